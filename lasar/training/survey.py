"""One reading of every episode's text before a run, to refuse now what would stop it hours in."""

from typing import NamedTuple

from lasar.model import Question
from lasar.model.text import Text
from lasar.records import naming
from lasar.training.corpus import Corpus


class Survey(NamedTuple):
    texts: set[str]  # every instruction, wording, option and answer
    unknown_share: float  # of the tokens, that the tokenizer does not know


def survey(corpus: Corpus, text: Text) -> Survey:
    texts: set[str] = set()
    unknown = total = 0
    for store in corpus.stores:
        for record in store:
            texts.add(record.instruction)
            with naming(f"episode {record.id} of {store.path}"):
                if impossible := set(record.advice) - set(corpus.embodiment.actions):
                    raise ValueError(f"its embodiment cannot {min(impossible).name}")
                tokens = text.instruction(record.instruction)
                for query in record.queries:
                    texts.update(query.phrasings, query.options, [query.answer])
                    longest = Question(query.step, max(query.phrasings, key=len), query.answer, query.options)
                    tokens += text.question(longest.text, longest.options) + text.answer(longest.answer)
            unknown += sum(token == text.unknown for token in tokens)
            total += len(tokens)
    return Survey(texts, unknown / total)
