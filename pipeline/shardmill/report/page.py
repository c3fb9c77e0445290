"""Fills in the page's template."""

from typing import Any

import jinja2

from shardmill.loader.shards import Output
from shardmill.log import printable
from shardmill.output.folder import REPORT, OutputFolder
from shardmill.progress import brief, brief_bytes
from shardmill.report.charts import colours, draw_charts
from shardmill.report.figures import gather
from shardmill.storage import Location


def write_report(location: Location, page: Location | None = None) -> dict[str, Any]:
    """Returns the page's path and its figures."""
    folder = OutputFolder(location)
    figures, page = gather(Output(folder, folder.read_manifest())), page or folder / REPORT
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
