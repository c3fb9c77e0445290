"""Finds e-mail and IP addresses, also through escapes, and tells them from code that only looks like one."""

import ipaddress
import re
from collections.abc import Iterator
from contextlib import suppress

Span = tuple[int, int]

# For Arrow's RE2, which takes linear time on any text. It picks the documents that the slower search has to see.
MAY_HOLD = (
    r"\S(@|＠|%40|\\u0040|\\x40|&#0*64;|&#[xX]0*40;|&commat;)\S|\d\.\d+\.\d+\.\d|[23][[:xdigit:]]{3}:[[:xdigit:]]*:"
)
HEX = "[0-9A-Fa-f]"
ESCAPE = re.compile(
    rf"(?:\\{{1,8}}u(?P<u>{HEX}{{4}})|\\{{1,8}}x(?P<x>{HEX}{{2}})|%(?P<percent>[2-7]{HEX})|&#[xX](?P<entity>{HEX}{{2,4}});"
    r"|&#(?P<decimal>\d{2,4});|(?P<at>&commat;|＠)|\\[\\nrtbf])"
)
FILLER = "\uf8fe"  # takes the places that an escape has beyond its character's
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # where nothing parts an address from the words around it
LETTER = rf"(?:(?![{UNSPACED}])[^\W_]|[{FILLER}\u0300-\u036f\u0900-\u0963\u0980-\u0dff])"
SOLO = rf"[{UNSPACED}{FILLER}]"
NAME = rf"(?:{LETTER}|[_%+-])"
NAME_BACKWARDS = re.compile(rf"{FILLER}*+(?:{NAME}(?:{NAME}|[.'](?={NAME}))*+|(?:[{UNSPACED}]{FILLER}*+){{1,8}})")
UNSPACED_ENDINGS = re.sub(
    r"[^|]",
    rf"\g<0>{FILLER}*",
    "中国|中國|公司|网络|網絡|网址|商城|在线|广告|台灣|台湾|香港|测试|測試|コム|みんな|テスト|ไทย",
)
DOMAIN = re.compile(
    rf"@{FILLER}*+(?P<first>(?:{LETTER}|-){{1,255}}+|{SOLO}{{1,96}}+)\.(?:(?:(?:{LETTER}|-){{1,255}}+|{SOLO}{{1,96}}+)\.){{0,7}}"
    rf"{FILLER}*+(?P<last>xn--[a-z0-9-]+|(?:(?!\d){LETTER}){{2,63}}+(?![\d_])|{UNSPACED_ENDINGS})"
)
USUAL_ENDING = re.compile(r"(?i)com|org|net|edu|gov|mil|int|info|biz|name|dev|app|test|example|[a-z]{2}|[^\0-\x7f]+")
CODE_OBJECTS = frozenset(("self", "cls", "this", "np", "numpy", "jnp", "torch", "tf", "sp", "scipy", "params"))
CODE_ENDINGS = frozenset(
    """png jpg jpeg gif svg webp ico js css json html txt yaml yml xml conf service socket target
    weight weights bias data values shape grad transpose conj real imag matrix""".split()  # noqa: SIM905
)
LONGEST_NAME = 1024
IP = re.compile(
    r"(?<![0-9A-Za-z])(?<![0-9]\.)(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?![0-9A-Za-z]|\.[0-9])"
    rf"|(?<![0-9A-Za-z])[23]{HEX}{{3}}(?:::?{HEX}{{1,4}}){{1,7}}(?:::)?(?![0-9A-Za-z])"
)
# Four numbers are a version, a section or an object identifier after these, or before those.
BEFORE_NO_IP = re.compile(
    r"(?i)(?:[\w\]] ?[<>~!]= ?|[\w\]](?<!ip)(?<!addr)(?<!host)===?|(?<![\w./])[a-z][\w-]*/"
    r"|(?<!ip)(?<![\d.])[a-z\d]-|#|§ ?|\bv\.? ?"
    r"|(?:version|\bver|release|build|\bsec(?:tions?|\.)?|chapter|clause|\btable|\bfigure|\boid|identifier|rfc ?\d+)s?"
    r"(?:__)?[\W_]{1,6}(?:is |of )?)$"
)
AFTER_NO_IP = re.compile(
    r"(?i)\+\w|-(?:dev|rc|alpha|beta|cp\d|py\d|snapshot)|\.(?:dev|post|tar|zip|dist|egg|whl|dll|so)\b"
)


def _unescaped(found: re.Match[str]) -> str:
    kind = found.lastgroup
    character = "@" if kind == "at" else chr(int(found[kind], 10 if kind == "decimal" else 16)) if kind else " "
    return character.ljust(len(found[0]), FILLER if character.isalnum() or character in "@._+-" else " ")


def unescaped(text: str) -> str:
    """Every character keeps its place."""
    return ESCAPE.sub(_unescaped, text)


def _is_code(text: str, start: int, domain: re.Match[str]) -> bool:
    """Such as a product of matrices, `logo@2x.png` or a remote of git's."""
    name, last, after = text[start : domain.start()], domain["last"].replace(FILLER, ""), text[domain.end() :][:1]
    if domain["first"] in CODE_OBJECTS or last.lower() in CODE_ENDINGS or (name == "git" and after in (":", "/")):
        return True
    is_called = after in ("(", "[")
    if USUAL_ENDING.fullmatch(last):
        return is_called and len(last) == 2 and len(name) < 3
    return (
        is_called or len(name) < 3 or text[max(0, start - 2) : start] == "= " or not (last.islower() or last.isupper())
    )


def emails(text: str) -> Iterator[Span]:
    for domain in DOMAIN.finditer(text):
        if name := NAME_BACKWARDS.match(text[max(0, domain.start() - LONGEST_NAME) : domain.start()][::-1]):
            start = domain.start() - name.end()
            if not _is_code(text, start, domain):
                yield start, domain.end()


def ips(text: str) -> Iterator[Span]:
    for found in IP.finditer(text):
        start, stop = found.span()
        with suppress(ValueError):
            address = ipaddress.ip_address(found[0])
            is_other = BEFORE_NO_IP.search(text, max(0, start - 32), start) or AFTER_NO_IP.match(text, stop)
            if address.is_global and not address.is_multicast and not (address.version == 4 and is_other):
                yield start, stop
