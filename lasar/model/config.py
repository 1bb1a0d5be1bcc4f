"""What a LASAR is made of. Presets are values of `ModelConfig`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from lasar.embodiment import Embodiment

Grid = tuple[int, int]  # rows, columns
Quantization = Literal["int8", "nf4"]


@dataclass(frozen=True)
class Preprocessing:
    """The whole frame is resized to `size` (height, width), scaled to [0, 1] and normalised. Nothing is cropped."""

    size: tuple[int, int]
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    resample: Literal["bilinear", "bicubic"] = "bicubic"


@dataclass(frozen=True)
class EncoderConfig:
    """A pretrained encoder by hub `name` or folder, or a randomly initialised one by `architecture`.

    `architecture` is a Transformers config as a dict, or the arguments of VGGT's aggregator or of `TinyEncoder`.
    A pretrained encoder brings its own `preprocessing`.
    """

    name: str | None = None
    kind: Literal["transformers", "vggt", "tiny"] = "transformers"
    architecture: dict[str, Any] | None = None
    preprocessing: Preprocessing | None = None

    def __post_init__(self) -> None:
        if (self.name is None) == (self.architecture is None):
            raise ValueError("an encoder needs either a name or an architecture, and not both")
        if self.name is None and self.preprocessing is None:
            raise ValueError("an encoder given by its architecture needs preprocessing")
        if self.name is not None and self.kind == "tiny":
            raise ValueError("an encoder of kind 'tiny' has no pretrained weights to name; set its kind too")


@dataclass(frozen=True)
class ReasonerConfig:
    """A pretrained causal LM and its tokenizer by hub `name` or folder, or a random one by `architecture`.

    `architecture` is a Transformers config as a dict. It comes with a word-level tokenizer, which knows every word of
    the texts in `vocabulary`. With `lora_rank` above 0 the LM is frozen, and adapters on its linear layers train.
    """

    name: str | None = None
    architecture: dict[str, Any] | None = None
    vocabulary: tuple[str, ...] = ()
    lora_rank: int = 0

    def __post_init__(self) -> None:
        if (self.name is None) == (self.architecture is None):
            raise ValueError("the reasoner needs either a name or an architecture, and not both")
        if self.lora_rank < 0:
            raise ValueError(f"lora_rank must be 0 or more, got {self.lora_rank}")


@dataclass(frozen=True)
class LossConfig:
    """The paper's weights, and the length of ST-CRL's queue of recent activated maps."""

    qa_weight: float = 1.0
    crl_weight: float = 0.1
    semantic_weight: float = 0.2
    episodic_weight: float = 0.1
    entropy_weight: float = 0.1
    temperature: float = 0.07
    negatives: tuple[int, int, int] = (8, 8, 16)  # spatial, semantic, distractors
    queue_size: int = 4096


@dataclass(frozen=True)
class ModelConfig:
    """Everything that shapes the model. The defaults are those of the pretrained presets."""

    semantic: EncoderConfig
    geometric: EncoderConfig
    reasoner: ReasonerConfig
    embodiment: Embodiment = field(default_factory=Embodiment)
    loss: LossConfig = field(default_factory=LossConfig)
    dtype: Literal["float32", "bfloat16"] = "bfloat16"  # of frozen weights and of arithmetic

    heads: int = 8  # of fusion, pooling and the atlas
    atlas_codes: int = 512
    map_projections: bool = False  # learned ones in pooling and the atlas's read, as checkpoints of format 1 have

    feature_grid: Grid = (14, 14)  # both encoders' features are pooled to this
    detail_grid: Grid = (14, 14)  # the current frame, in a branch
    summary_grid: Grid = (2, 2)  # each frame, in the trunk
    recall_grid: Grid = (7, 7)  # a past frame that a question recalls
    action_token: bool = True  # in the trunk, the previous action is a token of its own, or is added to the summary
    trunk_steps: int = 400  # a token sees the instruction and this many of the latest steps
    recall_frames: int = 16  # a question recalls at most this many frames, spread over the whole episode
    recall: Literal["tokens", "lookup"] = "tokens"  # they join the question's branch, or its words look them up

    # For ablations and baselines.
    uses_geometry: bool = True  # if not, F' = F
    uses_map: bool = True  # if not, there is no cognitive map, and [MAP] has a plain learned embedding
    blind: bool = False  # every frame looks the same

    max_instruction_tokens: int = 512
    max_question_tokens: int = 512  # options included
    max_answer_tokens: int = 32  # of a generated answer
    tokens_per_pass: int = 16384  # in training, branches past this budget go through the reasoner in further passes

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, tuple) and min(value if isinstance(value, tuple) else [value]) < 1:
                raise ValueError(f"{name} must be positive, got {value}")
        for name in ("detail_grid", "summary_grid", "recall_grid"):
            grid = getattr(self, name)
            if grid[0] > self.feature_grid[0] or grid[1] > self.feature_grid[1]:
                raise ValueError(f"{name} {grid} is finer than feature_grid {self.feature_grid}")
        if self.recall == "lookup" and self.recall_grid != self.feature_grid:
            raise ValueError(f"a lookup reads every cell, so recall_grid must be feature_grid {self.feature_grid}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ModelConfig":
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        return parse(cls, values, "config")


def parse(expected: Any, value: Any, where: str) -> Any:
    """Read JSON-like `value` as the type `expected`. An unknown key or a wrong type is an error that names it."""
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is UnionType:  # always `X | None`
        return None if value is None else parse(arguments[0], value, where)
    if isinstance(expected, type) and is_dataclass(expected) and isinstance(value, Mapping):
        if unknown := value.keys() - {known.name for known in fields(expected)}:
            raise ValueError(f"unknown key {where}.{min(unknown)}")
        types = get_type_hints(expected)
        try:
            return expected(**{key: parse(types[key], item, f"{where}.{key}") for key, item in value.items()})
        except TypeError as error:
            raise ValueError(f"{where} is incomplete: {error}") from None
    if origin is tuple and isinstance(value, list | tuple) and (... in arguments or len(value) == len(arguments)):
        return tuple(parse(arguments[0], item, where) for item in value)
    if expected is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"{where} must be one of {arguments}, got {value!r}")
        return value
    if expected is not float and type(value) is (origin or expected):
        return value
    raise ValueError(f"{where} must be {expected if origin else expected.__name__}, got {value!r}")
