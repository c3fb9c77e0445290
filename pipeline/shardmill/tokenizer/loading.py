"""Finds a tokenizer by path or name, and stores one in a folder."""

import re
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, first_line
from shardmill.storage import Access, Location, locate
from shardmill.storage.hub import ask_hub
from shardmill.tokenizer import spec as names
from shardmill.tokenizer.failures import library_errors
from shardmill.tokenizer.published import FILE_NAMES, NAMES, Published, Reader, as_text, parse_object, read_published
from shardmill.tokenizer.ranks import spec_from_ranks
from shardmill.tokenizer.spec import Spec, config_file, notes_file, usual_roles

MAX_FILE_BYTES = 1 << 30
TIKTOKEN_NAME = re.compile(r"[a-z]+\d+k_[a-z]+")
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
TOKENIZER_JSON = re.compile(rb'(?s)\W{0,8}\{.*?"model"\s*:\s*\{')  # which may have any name
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
# These settings come first in a saved config, and are the only ones that a retrained tokenizer inherits.
USUAL_SETTINGS = ("chat_template", "model_max_length", "padding_side", "cls_token", "sep_token", "mask_token")
# These name a class or a file that the saved folder does not have.
DROPPED_SETTING = re.compile(r"tokenizer_class|auto_map|name_or_path|is_local|local_files_only|\w+_files?")


def _token_text(setting: Any) -> Any:
    """transformers saves a token as its text, or as an object that holds it."""
    if isinstance(setting, list):
        return [_token_text(item) for item in setting]
    return setting["content"] if isinstance(setting, dict) and "content" in setting else setting


def _known_tokens(spec: Spec, named: dict[str, Any]) -> dict[str, str]:
    return {role: token for role, token in named.items() if isinstance(token, str) and token in spec.vocabulary}


def _framing_tokens(spec: Spec, settings: dict[str, Any]) -> dict[str, str]:
    """A bos and an eos with unusual names: what the post-processor puts around a text, or else cls and sep."""
    from tokenizers import Encoding

    named = {"bos": settings.get("cls_token"), "eos": settings.get("sep_token")}
    if processor := spec.tokenizers.post_processor:
        (text := Encoding()).pad(1, pad_token="")
        with library_errors(f"The post-processor of {spec.origin} fails", "Correct it"):
            marks = processor.process(text).tokens
        named |= {role: token for role, token in (("bos", marks[0]), ("eos", marks[-1])) if token}
    return _known_tokens(spec, named)


def _completed_config(spec: Spec, settings: dict[str, Any]) -> bytes:
    named = {role: settings.pop(f"{role}_token", None) for role in names.USUAL_NAMES}
    roles = _known_tokens(spec, named)
    if not roles.keys() & {"bos", "eos"}:
        roles = usual_roles(spec.special_tokens) | roles
    if not roles.keys() & {"bos", "eos"}:
        roles = _framing_tokens(spec, settings) | roles
    usual = {key: settings[key] for key in USUAL_SETTINGS if settings.get(key)}
    others = {key: value for key, value in settings.items() if not DROPPED_SETTING.fullmatch(key)}
    return config_file(roles, usual | others)


def _settings(read: Reader, origin: str) -> dict[str, Any]:
    settings = parse_object(read(SPECIAL_TOKENS_MAP), f"{origin}/{SPECIAL_TOKENS_MAP}")
    settings |= parse_object(read(names.CONFIG), f"{origin}/{names.CONFIG}")
    return {key: _token_text(value) for key, value in settings.items()}


def _completed(spec: Spec, read: Reader, settings: dict[str, Any]) -> Spec:
    """With the files that shardmill adds."""
    spec.files[names.CONFIG] = _completed_config(spec, settings)
    spec.files |= {path: data for path in names.TEMPLATE_FILES.values() if (data := read(path)) is not None}
    return spec


def _from_published(read: Reader, folder: str, name: str) -> Spec:
    settings = _settings(read, folder)
    return _completed(read_published(Published(read, folder, name, settings)), read, settings)


def _from_files(read: Reader, origin: str, document: str = names.DOCUMENT) -> Spec:
    """A folder that shardmill saved comes back as it is."""
    if (data := read(document)) is None:
        if name := next((name for name in FILE_NAMES if read(name) is not None), None):
            return _from_published(read, origin, name)
        raise ShardmillError(
            f"{origin} has no {document}, nor any of {', '.join(FILE_NAMES)}. Give a folder that has one; "
            "transformers' save_pretrained writes the first."
        )
    files = {names.DOCUMENT: as_text(data, f"The {document} of {origin}").encode()}
    if document == names.DOCUMENT and (notes := read(names.NOTES)):
        if parse_object(notes, f"{origin}/{names.NOTES}").get("format_version") != names.FORMAT_VERSION:
            raise ShardmillError(f"{origin} was saved in a format that this release does not know. Upgrade shardmill.")
        files |= {name: stored for name in names.FILE_NAMES[1:] if (stored := read(name)) is not None}
        for name in (names.CONFIG, *([names.RANKS_NOTES] if names.RANKS in files else [])):
            if not parse_object(files.get(name), f"{origin}/{name}"):
                raise ShardmillError(f"{origin} lacks its {name}. Copy the whole folder.")
        if lacking := set(names.DECIDING.get(Spec(files, origin).library, ())) - set(files):
            raise ShardmillError(f"{origin} lacks its {min(lacking)}. Copy the whole folder.")
        return Spec(files, origin)
    return _completed(Spec(files | {names.NOTES: notes_file("tokenizers")}, origin), read, _settings(read, origin))


def _folder_reader(folder: Location) -> Reader:
    def read(name: str) -> bytes | None:
        entry = (folder / name).stat()
        if entry and entry.size > MAX_FILE_BYTES:
            raise ShardmillError(f"{entry.location} is over 1 GiB, which no tokenizer file is. Check the path.")
        return entry and entry.location.read()

    return read


def _from_tiktoken(name: str) -> Spec:
    import tiktoken

    try:
        encoding = tiktoken.get_encoding(name)
    except Exception as error:  # an unknown name, or any failure of its download
        known = ", ".join(tiktoken.list_encoding_names())
        raise ShardmillError(
            f"tiktoken could not load {name}: {first_line(error)}. Check the network and the name ({known})."
        ) from error
    return spec_from_ranks(encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens, name)


def _hub_reader(repository: str) -> Reader:
    from huggingface_hub import constants, errors, hf_hub_download

    def download(name: str) -> bytes | None:
        try:
            return Path(hf_hub_download(repository, name)).read_bytes()
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 lacks the Hub's own header, and an offline cache cannot tell either.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if name != names.DOCUMENT and (status == 404 or constants.HF_HUB_OFFLINE):
                return None
            raise

    return lambda name: ask_hub(f"The tokenizer {repository} (which is no local path)", lambda: download(name))


def is_named(name: str) -> bool:
    """Whether this is a Hub or tiktoken name, and no path."""
    looks_named = HUB_NAME.fullmatch(name) and not name.lower().endswith((".json", ".tiktoken", ".model", ".txt"))
    return bool(looks_named) and not Path(name).exists()


def load_spec(name: str, access: Access | None = None) -> Spec:
    if is_named(name):
        if TIKTOKEN_NAME.fullmatch(name):
            return _from_tiktoken(name)
        return _from_files(_hub_reader("openai-community/gpt2" if name == "gpt2" else name), name)
    place = locate(name, access)
    if place.stat():
        read, folder = _folder_reader(place.parent), place.parent.url
        if place.name.lower().endswith(".tiktoken"):  # the settings beside it are some tokenizer.json's
            return read_published(Published(read, folder, place.name, {}))
        if NAMES.fullmatch(place.name) and not TOKENIZER_JSON.match(read(place.name) or b""):
            return _from_published(read, folder, place.name)
        return _from_files(read, place.url, place.name)
    if not (place / names.DOCUMENT).stat() and (place / "tokenizer" / names.DOCUMENT).stat():
        place /= "tokenizer"  # a job's output folder
    return read_spec(place)


def read_spec(folder: Location) -> Spec:
    return _from_files(_folder_reader(folder), folder.url)


def save_spec(spec: Spec, folder: Location) -> None:
    """Files that are already right are left alone. Until the last is written, the folder has no NOTES."""
    stale = [name for name in names.FILE_NAMES if (folder / name).read_if_present() != spec.files.get(name)]
    if stale:
        (folder / names.NOTES).delete()
        for name in dict.fromkeys([*stale, names.NOTES]):
            if name in spec.files:
                (folder / name).write(spec.files[name], durable=True)
            else:
                (folder / name).delete()
