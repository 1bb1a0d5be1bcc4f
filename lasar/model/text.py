"""Instructions, questions and answers as token ids. None of it needs torch, so a command can check its text at once."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from lasar.folders import read_json
from lasar.model.config import ModelConfig
from lasar.model.manifest import REASONER, load_config

END, UNKNOWN = "<end>", "<unknown>"  # of a word-level tokenizer
_OPTION_MARK = "|"
_MAX_CHARACTERS_A_TOKEN = 64  # far above any prose; longer text is refused without the seconds that tokenizing takes


def word_tokenizer(vocabulary: Iterable[str]) -> Tokenizer:
    """A lower-casing tokenizer with one id for each word and punctuation mark in the texts of `vocabulary`."""
    normalizer = normalizers.Lowercase()
    splitter = pre_tokenizers.Split(Regex(r"\w+(?:[.'-]\w+)*|[^\w\s]"), behavior="removed", invert=True)
    text = normalizer.normalize_str(" ".join({_OPTION_MARK, *vocabulary}))
    words = [END, UNKNOWN, *sorted({word for word, _ in splitter.pre_tokenize_str(text)})]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=UNKNOWN))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    return tokenizer


class Text:
    """The wording of the model's prompts, and their limits. `end` is the token that ends an answer."""

    def __init__(self, tokenizer: Tokenizer, config: ModelConfig, end: str | None = END) -> None:
        if not isinstance(end, str) or (end_id := tokenizer.token_to_id(end)) is None:
            raise ValueError(f"{config.reasoner.name} has no eos_token in a tokenizer_config.json")
        self.config = config
        self.end: int = end_id
        # The id of every word outside the vocabulary. A pretrained tokenizer can spell any word, and has none.
        self.unknown: int | None = tokenizer.token_to_id(UNKNOWN)
        self._tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # "<|im_end|>" in a user's text is just text

    @classmethod
    def from_checkpoint(cls, path: str | Path) -> "Text":
        """How a checkpoint will read text, with no model loaded."""
        config, file = load_config(path), Path(path, REASONER, "tokenizer.json")
        try:
            tokenizer = Tokenizer.from_buffer(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is damaged: {error}") from None
        return cls(tokenizer, config, read_json(file.with_name("tokenizer_config.json")).get("eos_token"))

    def instruction(self, instruction: str | None) -> list[int]:
        """Starts with the token that separates documents, so that even a video's trunk has a root."""
        text = "" if instruction is None else instruction
        return [self.end, *self._encode("the instruction", text, self.config.max_instruction_tokens)]

    def question(self, question: str, options: Sequence[str] | None) -> list[int]:
        parts = [_checked("the question", question), *(_checked("an option", option) for option in options or ())]
        if not "".join(parts).strip():
            raise ValueError("the question is empty")
        what = "the question with its options" if options else "the question"
        return self._encode(what, f" {_OPTION_MARK} ".join(parts), self.config.max_question_tokens)

    def answer(self, answer: str) -> list[int]:
        return [*self._encode("the answer", answer, self.config.max_question_tokens), self.end]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode([word for word in ids if word != self.end]).strip()

    def unknown_words(self, text: str) -> list[str]:
        """Those that a word-level tokenizer lacks, and so cannot tell apart."""
        if self.unknown is None:
            return []
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        spans = zip(tokens.ids, tokens.offsets, strict=True)
        return [text[start:stop] for word, (start, stop) in spans if word == self.unknown]

    def _encode(self, what: str, text: str, limit: int) -> list[int]:
        if len(_checked(what, text)) > limit * _MAX_CHARACTERS_A_TOKEN:
            raise ValueError(f"{what} has {len(text)} characters, and this model takes at most {limit} tokens")
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if len(ids) > limit:
            raise ValueError(f"{what} has {len(ids)} tokens, and this model takes at most {limit}: {text[:60]!r}...")
        return ids


def listed(options: Sequence[str] | None) -> list[str]:
    """`options` as a list, which is empty for a free answer."""
    if options is None:
        return []
    if isinstance(options, str | Mapping) or not isinstance(options, Iterable) or not (choices := list(options)):
        raise ValueError(f"options must be a list of one or more strings, got {options!r}")
    return choices


def _checked(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:  # as from a command line that is not in UTF-8
        raise ValueError(f"{what} is not valid Unicode: {error.reason}, at character {error.start}") from None
    return text
