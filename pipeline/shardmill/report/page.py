"""Fills in the page's template."""

from typing import Any

import jinja2

from shardmill.manifest import REPORT, read_manifest
from shardmill.progress import brief, brief_bytes, printable
from shardmill.report.charts import colours, draw_charts
from shardmill.report.figures import gather
from shardmill.storage import Location


def write_report(folder: Location, page: Location | None = None) -> dict[str, Any]:
    """Returns the page's path and its figures."""
    figures, page = gather(folder, read_manifest(folder)), page or folder / REPORT
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardmill.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "brief": brief,
        "brief_bytes": brief_bytes,
        "printable": printable,
        "number": "{:,}".format,
        "percent": "{:.2%}".format,
    }
    text = environment.get_template("page.html").render(
        **figures, charts=draw_charts(figures), colours=colours(figures)
    )
    page.write(text.encode(errors="replace"))
    return {"path": page.url, **figures}
