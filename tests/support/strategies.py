"""Random patterns and random text."""

from hypothesis import strategies as st

ATOMS = [
    *"abc1 'é",
    ".",
    r"\n",
    r"\s",
    r"\S",
    r"\d",
    r"\w",
    r"\p{L}",
    r"\p{Lu}",
    r"\p{N}",
    "[a-c]",
    "[^a ]",
    r"[^\s\p{L}]",
    r"[\r\n]",
    "(?i:a)",
]
QUANTIFIERS = ["", "", "?", "*", "+", "{2}", "{1,3}", "{2,}", "+?", "*?", "??", "{1,2}?"]
POSSESSIVE = ["++", "*+", "?+", "{1,3}+"]
FRAGMENTS = [
    *"aabbcAZ12 '\n\r\t.é٣日_ſ\x00\x04\u00a0\u0301🌾",
    "  ",
    "'s",
    "'LL",
    "\r\n",
    "the",
    " def",
    "<|endoftext|>",
    "e\u0301",
    "한",
    "\u1112\u1161",
]

_simple = st.tuples(st.sampled_from(ATOMS), st.sampled_from(QUANTIFIERS + POSSESSIVE)).map("".join)


def _compound(inner):
    return st.one_of(
        st.lists(inner, min_size=2, max_size=3).map("".join),
        st.tuples(st.lists(inner, min_size=1, max_size=3).map("|".join), st.sampled_from(QUANTIFIERS)).map(
            lambda pair: "(?:{}){}".format(*pair)
        ),
        st.tuples(inner, st.sampled_from("!="), inner).map(lambda parts: "{}(?{}{})".format(*parts)),
        inner.map(lambda item: item + "$"),
    )


_branch = st.tuples(
    st.sampled_from(ATOMS),
    st.sampled_from(["", "+", "++", "{1,3}"]),
    st.just("") | st.recursive(_simple, _compound, max_leaves=5),
)
patterns = st.lists(_branch.map("".join) | st.recursive(_simple, _compound, max_leaves=4), min_size=1, max_size=4).map(
    "|".join
)

_run = st.tuples(st.sampled_from(FRAGMENTS), st.sampled_from([2, 7, 16, 31, 33, 70, 260, 600])).map(
    lambda pair: pair[0] * pair[1]
)
short_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
texts = st.lists(short_texts | _run | st.text(max_size=8), max_size=8).map("".join)

# What normalizers and the models of characters stumble over: marks in any order, jamo, graphemes, controls and markers.
AWKWARD = [
    *"▁▁  ,.#<>ﬁİΣß\x0b\x0c\x1f\x7f\x85\xad\u0323\u0345\u0600\u094d",
    *"\u0915\u093f\u0e01\u0e33\u1112\u1161\u11ab\u1680\u200b",
    *"\u200d\u2028\u3000",
    *"\u3161\u30ab\u3099\uff76\uff9e\ufe0f\ufdfa\ufffd\u302e\u00a8\u00a9\u212b。、",
    *"\U0001d165\U0001f1e9\U0001f3fd\U00020000\U000e0100\U0010fffd",
    *("##", "<unk>", "[UNK]", "</s>", "<s>", "<0x0A>", "``", "> </", "<tool>", " <mask> "),
]
awkward_texts = st.lists(
    st.sampled_from(AWKWARD) | st.sampled_from(FRAGMENTS) | short_texts | _run | st.characters(codec="utf-8"),
    max_size=16,
).map("".join)
