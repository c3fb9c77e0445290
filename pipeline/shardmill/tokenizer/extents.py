"""Which bytes of a text each token stands for, worked out from the ids alone.

A token of characters is never given more bytes than it stands for. So if a text's tokens add up to its length, each is
where its size puts it. Any other text is left to the library's offsets.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import buffers
from shardmill.tokenizer.cutting import PREPEND, Cutting, unmarking
from shardmill.tokenizer.plan import BytePlan, CharacterPlan, Plan
from shardmill.tokenizer.spec import Spec
from shardmill.tokenizer.tables import BPE
from shardmill.tokenizer.vocabularies import BYTE_TOKEN

if TYPE_CHECKING:
    from shardmill.tokenizer.segments import Segments

UNKNOWABLE = -(1 << 30)  # a size with which no text adds up


def has_extents(spec: Spec, plan: Plan | None) -> bool:
    if isinstance(plan, BytePlan):
        return plan.cutting.prefix_space == "never"
    # SentencePiece breaks ties between merges otherwise than `tokenizers`, which transformers would use.
    if plan is None or spec.library != "tokenizers" or plan.vocabulary.model != BPE:
        return False
    unmark = unmarking(plan.cutting.marker)
    allowed = [(unmark,), (PREPEND, unmark)] if plan.cutting.unmarked else [()]
    return plan.cutting.normalizers in allowed and not plan.cutting.drops_space


def _character_sizes(spec: Spec, plan: CharacterPlan) -> list[int]:
    marker, sizes = plan.cutting.marker or " ", [UNKNOWABLE] * spec.size
    unknown = spec.tokenizers.id_to_token(plan.vocabulary.unknown) if plan.vocabulary.unknown >= 0 else None
    for token, number in spec.vocabulary.items():
        if not (unknown and unknown in token):
            sizes[number] = len(BYTE_TOKEN.sub("?", token).replace(marker, " ").encode())
    return sizes


def token_sizes(spec: Spec, plan: Plan) -> NDArray[np.int32]:
    """Each id's bytes."""
    is_prefixed = PREPEND in plan.cutting.normalizers or plan.cutting.prefix_space != "never"
    own = list(map(len, spec.token_bytes)) if isinstance(plan, BytePlan) else _character_sizes(spec, plan)
    sizes = np.array(own, np.int32)
    for number, one in spec.tokenizers.get_added_tokens_decoder().items():
        moves_prefixes = is_prefixed and (one.normalized or not one.special)
        if one.lstrip or one.rstrip or one.single_word or moves_prefixes:
            sizes[number] = UNKNOWABLE
    return sizes


def prefix_places(cutting: Cutting, segments: "Segments") -> NDArray[np.int64]:
    """Where the tokenizer puts a space before a segment's text. That space goes with the character after it."""
    offsets = buffers(segments.texts)[1]
    if PREPEND in cutting.normalizers:
        wanted = np.diff(offsets) > 0
    else:
        allowed = segments.opens if cutting.prefix_space == "first" else cutting.prefix_space == "always"
        wanted = segments.bare & allowed
    return offsets[:-1][wanted & (segments.tokens < 0)]
