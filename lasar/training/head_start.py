"""Starting weights for a reasoner that has had no pretraining, and has only minutes to link words with what it sees."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar.model import Lasar
from lasar.model.evidence import Evidence
from lasar.model.memory import normalize
from lasar.training.teaching import Pictures
from lasar.worlds import CATEGORY_CLASSES, COLOUR_CLASSES, ROOM_CLASSES

CLASSES = CATEGORY_CLASSES + COLOUR_CLASSES + ROOM_CLASSES
NAMED = [index for index, name in enumerate(CLASSES) if name != "none"]
PICTURES = 2048

WORD_SCALE = 0.2  # near that of a frame's tokens, so that neither drowns the other
ANSWER_SCALE = 0.05
MAP_GAIN = 0.2  # an untrained cognitive map is noise, on the very token that answers are read from
MATCH_GAIN, COPY_GAIN = 0.7, 0.4
NEARBY_DIMENSIONS, NEARBY_BIAS = slice(2, 5), 3.0  # under RoPE these turn by a radian in 6 to 30 tokens
LOOKUP_GAIN = 1.5
NAME_MARGIN, OTHER_THRESHOLD = 4.0, 10.0  # in logits: a name finds even a doubtful match, and other words nothing


@torch.no_grad()
def give_head_start(model: Lasar, pictures: Pictures) -> None:
    """A thing's name starts as the token that the sight of it gives, and looks for it in the frames."""
    chosen = torch.randint(len(pictures.frames), (PICTURES,))
    features, shares = model.encode(pictures.frames[chosen]), pictures.classes[chosen].to(model.device)
    names = [model.text.answer(CLASSES[index])[0] for index in NAMED]  # by their first words
    looks = _looks(model.projector(model.fusion(features)).detail, shares)[NAMED]

    lm = model.reasoner.lm
    words, answers = lm.get_input_embeddings().weight, lm.get_output_embeddings().weight
    for weight in (words, model.action_embedding.weight, model.map_projection.bias):
        weight.normal_(std=WORD_SCALE)
    words[names], answers[names] = WORD_SCALE * looks, ANSWER_SCALE * looks
    model.map_projection.weight.mul_(MAP_GAIN)
    if model.evidence is not None:
        cells = normalize(features.semantic.float()).flatten(0, 1)
        _point_names_at_cells(model.evidence, names, words[names], cells, shares.flatten(0, 1)[:, NAMED])
    _shape_attention([layer.self_attn for layer in lm.base_model.layers])


def _looks(tokens: Tensor, shares: Tensor) -> Tensor:
    """What each class adds to a token that shows it: [classes, reasoner width], at unit scale."""
    shares = F.adaptive_avg_pool1d(shares.mT, tokens.shape[1]).mT
    looks = _ridge(shares.flatten(0, 1), (tokens - tokens.mean(0)).flatten(0, 1), penalty=5.0)
    return F.normalize(looks) * looks.shape[1] ** 0.5


def _point_names_at_cells(evidence: Evidence, names: list[int], words: Tensor, cells: Tensor, shares: Tensor) -> None:
    """A name's query is a detector of its class, and what it finds reads as the `words` for what is there."""
    inputs = F.pad(cells, (0, 1), value=-1)  # the last weight is the threshold
    detectors = inputs.new_zeros(len(names), inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([detectors], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        error = len(names) * F.binary_cross_entropy_with_logits(inputs @ detectors.T, shares)
        (error := error + 1e-5 * detectors.square().sum()).backward()
        return error.detach()

    optimizer.step(loss)
    queries = evidence.queries.weight
    queries[:, -1] = OTHER_THRESHOLD
    queries[names] = LOOKUP_GAIN * detectors
    queries[names, -1] -= LOOKUP_GAIN * NAME_MARGIN
    evidence.looks.weight[:, : cells.shape[1]] = _ridge(cells, shares @ words, penalty=1.0).T


def _shape_attention(layers: list) -> None:
    """Every head copies from tokens like its own. Below the last layer, the first head also prefers nearby ones."""
    for attention in layers:
        attention.k_proj.weight.copy_(nn.init.orthogonal_(attention.q_proj.weight, MATCH_GAIN))
        attention.o_proj.weight.copy_(nn.init.orthogonal_(attention.v_proj.weight, COPY_GAIN).T)
    for attention in layers[:-1]:
        attention.q_proj.bias[NEARBY_DIMENSIONS] = attention.k_proj.bias[NEARBY_DIMENSIONS] = NEARBY_BIAS


def _ridge(inputs: Tensor, outputs: Tensor, penalty: float) -> Tensor:
    identity = torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(inputs.T @ inputs + penalty * identity, inputs.T @ outputs)
