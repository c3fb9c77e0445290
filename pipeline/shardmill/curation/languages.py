"""The rule filters' limits for languages other than English.

The numbers follow those that FineWeb2 publishes (Penedo et al., 2025), where those are looser than English's. Its words
come from a splitter for each language, so some of ours differ, above all for scripts without spaces.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError, choices

LANGUAGE = "shardmill language"  # the column in which the filter `language` leaves what it found
OTHER = "other"
# Codes; the least and the most mean word length; the least shares of alphabetic words and of punctuated lines; the
# most of repeated lines, of the commonest 2-gram and of repeated 5-grams; and stop words.
TABLE = """
ar,ara,arb 2  9 .78 .12 .30 .20 .17 في من على إلى أن عن مع التي هذا هذه الذي أو
bg,bul     3 10 .75 .12 .32 .20 .17 на и в се от за с да е че не по
bn,ben     3 24 .80 .12 .30 .20 .15 এবং ও এই করে একটি হয় থেকে জন্য করা না যে তার
ca,cat     2 11 .80 .12 .30 .22 .16 de la i el a en que per del amb les una
cs,ces     3 11 .78 .06 .31 .21 .17 a v se na je z s do o že pro to
da,dan     3 11 .79 .10 .31 .37 .17 i og at er en af til på for med den det
de,deu     3 15 .77 .00 .30 .20 .15 der und die in von den mit das zu ist auf für
el,ell     3 11 .80 .12 .31 .20 .17 και το του της η να την με που σε για από
es,spa     3 14 .80 .12 .30 .20 .15 de la en el y que a los del se un para
et,est,ekk 3 13 .72 .12 .36 .35 .17 ja on ei et ka oli kui see mis või ta ning
fa,fas,pes 2  9 .80 .12 .30 .20 .16 و در به از که را این است با برای آن یک
fi,fin     3 14 .75 .11 .30 .25 .15 ja on ei että oli se myös tai kun ovat joka jos
fr,fra     2 11 .80 .10 .30 .20 .15 de la et le à en les des un est du pour
gl,glg     1 10 .80 .12 .30 .30 .20 de a e o en que do da un para non unha
gu,guj     3 22 .80 .12 .30 .20 .15 છે અને આ એક માટે તે કે પર પણ જે સાથે નથી
he,heb     2  9 .79 .12 .34 .24 .16 של את על עם הוא לא או גם זה כי אם כל
hi,hin     2 21 .80 .09 .30 .21 .15 के में है की और से का को पर एक हैं लिए
hr,hrv     2 11 .75 .09 .31 .22 .17 i je u na se za da su s od a ili
hu,hun     3 15 .76 .06 .32 .23 .17 a az és hogy is egy nem van meg vagy de ha
id,ind     3 12 .75 .11 .30 .20 .17 yang dan di dengan untuk dari ini pada dalam tidak ke atau
it,ita     3 21 .80 .02 .30 .20 .15 di e il la in a che per un è del non
ja,jpn     1  6 .70 .09 .33 .24 .24 の に は を が と で た し て る す
ko,kor     1  6 .79 .06 .37 .28 .20
lt,lit     3 12 .68 .12 .32 .25 .18 ir yra kad į su iš buvo ar tai o kaip bet
lv,lav,lvs 2 13 .72 .12 .33 .53 .17 un ir ar no par uz kas ka vai lai arī to
mr,mar     2 35 .79 .00 .30 .20 .15 आहे आणि या व हे एक ते आहेत हा किंवा करा नाही
ms,msa,zsm 3 11 .75 .12 .33 .26 .19 yang dan di dengan untuk dari ini pada dalam tidak ke atau
nl,nld     3 17 .80 .10 .30 .21 .16 de van het een en in is op te dat voor met
no,nb,nob  3 12 .78 .10 .30 .20 .15 i og er en av til på som for med å det
pl,pol     3 12 .72 .08 .32 .22 .17 w i na z się do nie że jest o to a
pt,por     3 13 .80 .07 .30 .37 .16 de a e o que em do da um para com uma
ro,ron     1 14 .77 .08 .30 .20 .16 de în și şi a la cu din care pe o un
ru,rus     3 11 .71 .12 .32 .20 .17 в и на с не по что для к из или от
sk,slk     2 11 .75 .00 .32 .32 .18 a v sa na je z s do o že pre to
sl,slv     2 12 .78 .04 .32 .26 .17 je in v na se za da so z s ki ali
sr,srp     3 10 .80 .12 .30 .20 .15 је и у на да се за су од са je i u na da se za
sv,swe     3 12 .80 .12 .30 .24 .16 och i att en är av på som för med till det
sw,swa,swh 3  9 .80 .12 .30 .40 .19 na ya wa kwa katika ni za la cha kuwa hiyo kama
ta,tam     3 37 .77 .12 .30 .23 .15
te,tel     3 68 .73 .08 .30 .21 .15
th,tha     1 10 .70 .00 .35 .22 .19 ที่ การ และ ใน ของ มี เป็น ได้ ให้ ไม่ จะ ว่า
tr,tur     3 21 .77 .09 .30 .21 .15 ve bir bu da de için ile olarak daha veya olan çok
uk,ukr     3 11 .69 .12 .30 .20 .16 у в і на з та що до не для за або
ur,urd     2 31 .80 .10 .30 .20 .15 کے میں کی ہے اور سے کا کو نے پر ہیں یہ
vi,vie     3 11 .80 .12 .30 .22 .18 của và là các có được trong một cho với để không
zh,zho,cmn 1  5 .70 .10 .30 .26 .20 的 是 在 了 和 有 不 中 一 为 為 以
other      1 68 .68 .00 .37 .53 .24
"""
CHARACTERS_PER_WORD = {"zh": 2, "ja": 3, "th": 5}  # which are a word each to the filters
FEW_WORDS = ("et", "fi", "hu", "ko", "lt", "ta", "te", "tr")  # say as much in fewer


class Limits(NamedTuple):
    code: str
    numbers: list[float]
    stop_words: list[str]  # none where they are endings of other words


LANGUAGES = {
    code: Limits(codes.partition(",")[0], list(map(float, cells[:7])), cells[7:])
    for codes, *cells in map(str.split, TABLE.strip().splitlines())
    for code in codes.split(",")
}
ENGLISH = ("en", "eng")


def _code(label: str) -> str:
    """Of one like `de`, `pt-BR` or `__label__deu_Latn`."""
    return label.removeprefix("__label__").replace("-", "_").partition("_")[0].lower()


def checked_language(label: str, what: str) -> str:
    if _code(label) not in (*ENGLISH, *LANGUAGES):
        known = ["en", *dict.fromkeys(one.code for one in LANGUAGES.values())]
        raise ShardmillError(
            f"{what} has no limits for {label!r}. `{OTHER}` suits any language. {choices(label, known)}"
        )
    return label


def limits_of(label: str, rules: str, english: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a filter that differ for a language."""
    if _code(label) in ENGLISH:
        return {}
    code, numbers, stop_words = LANGUAGES.get(_code(label), LANGUAGES[OTHER])
    shortest, longest, alphabetic, punctuated, lines, top, repeated = numbers
    size = CHARACTERS_PER_WORD.get(code, 1)
    if rules == "gopher_quality":
        return {
            "min_mean_word_length": shortest,
            "max_mean_word_length": longest,
            "min_words": 35 if code in FEW_WORDS else 50,
            "max_words": 100_000 * size,
            "min_alphabetic_words": alphabetic,
        } | ({"stop_words": stop_words} if stop_words else {"min_stop_words": None})
    if rules == "gopher_repetition":
        return {
            "max_repeated_lines": lines,
            "max_top_ngrams": {n: most * top / 0.2 for n, most in (english["max_top_ngrams"] or {}).items()},
            "max_repeated_ngrams": {
                n: most * repeated / 0.15 for n, most in (english["max_repeated_ngrams"] or {}).items()
            },
            "characters_per_word": size,
        }
    is_dense = size > 1 or code in ("ko", OTHER)
    if rules == "fineweb":
        return {"min_punctuated_lines": punctuated, "short_line_length": 12 if is_dense else 30}
    unspaced = {"min_line_words": None, "max_word_length": None} if size > 1 or code == OTHER else {}
    unpunctuated = {"require_end_punctuation": False, "min_sentences": None} if code in ("th", OTHER) else {}
    return {"is_english": False} | unspaced | unpunctuated
