"""Instructions, questions and answers as token ids."""

from collections.abc import Iterable, Sequence

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lasar.model.config import ModelConfig

_OPTION_MARK = "|"
_MAX_CHARACTERS_A_TOKEN = 64  # far above any prose; longer text is refused without the seconds that tokenizing takes


def word_tokenizer(vocabulary: Iterable[str]) -> PreTrainedTokenizerFast:
    """A lower-casing tokenizer with one id for each word and punctuation mark in the texts of `vocabulary`."""
    normalizer = normalizers.Lowercase()
    splitter = pre_tokenizers.Split(Regex(r"\w+(?:[.'-]\w+)*|[^\w\s]"), behavior="removed", invert=True)
    text = normalizer.normalize_str(" ".join({_OPTION_MARK, *vocabulary}))
    words = ["<end>", "<unknown>", *sorted({word for word, _ in splitter.pre_tokenize_str(text)})]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unknown>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unknown>")


class Text:
    """The wording of the model's prompts, and their limits."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, config: ModelConfig) -> None:
        if tokenizer.eos_token_id is None:
            raise ValueError(f"the tokenizer of {tokenizer.name_or_path} has no eos_token in a tokenizer_config.json")
        self.tokenizer = tokenizer
        self.config = config
        self.end: int = tokenizer.eos_token_id
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # "<|im_end|>" in a user's text is just text

    def instruction(self, instruction: str | None) -> list[int]:
        """Starts with the token that separates documents, so that even a video's trunk has a root."""
        return [self.end, *self._encode("the instruction", instruction or "", self.config.max_instruction_tokens)]

    def question(self, question: str, options: Sequence[str] | None) -> list[int]:
        parts = [_checked("the question", question), *(_checked("an option", option) for option in options or ())]
        if not "".join(parts).strip():
            raise ValueError("the question is empty")
        return self._encode("the question", f" {_OPTION_MARK} ".join(parts), self.config.max_question_tokens)

    def answer(self, answer: str) -> list[int]:
        return [*self._encode("the answer", answer, self.config.max_question_tokens), self.end]

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids).strip()

    def _encode(self, what: str, text: str, limit: int) -> list[int]:
        if len(_checked(what, text)) > limit * _MAX_CHARACTERS_A_TOKEN:
            raise ValueError(f"{what} has {len(text)} characters, and this model takes at most {limit} tokens")
        ids = self._backend.encode(text, add_special_tokens=False).ids
        if len(ids) > limit:
            raise ValueError(f"{what} has {len(ids)} tokens, and this model takes at most {limit}: {text[:60]!r}...")
        return ids


def _checked(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, got {type(text).__name__}")
    text.encode()  # names a lone surrogate, which the tokenizer would only call "not str"
    return text
