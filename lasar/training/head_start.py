"""Starting weights for a reasoner that has had no pretraining, and has only minutes to link words with what it sees."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar.model import Lasar
from lasar.training.teaching import Pictures
from lasar.worlds import CATEGORY_CLASSES, COLOUR_CLASSES, ROOM_CLASSES

WORD_SCALE = 0.2  # near that of a frame's tokens, so that neither drowns the other
ANSWER_SCALE = 0.05
MATCH_GAIN, COPY_GAIN = 0.7, 0.4
PICTURES = 2048
RIDGE = 5.0


@torch.no_grad()
def give_head_start(model: Lasar, pictures: Pictures) -> None:
    """A thing's name starts as the token that the sight of it gives, and attention copies from like tokens."""
    lm = model.reasoner.lm
    words, answers = lm.get_input_embeddings().weight, lm.get_output_embeddings().weight
    words.normal_(std=WORD_SCALE)
    model.action_embedding.weight.normal_(std=WORD_SCALE)
    for name, look in zip(CATEGORY_CLASSES + COLOUR_CLASSES + ROOM_CLASSES, _looks(model, pictures), strict=True):
        if name != "none":
            first_word = model.text.answer(name)[0]
            words[first_word], answers[first_word] = WORD_SCALE * look, ANSWER_SCALE * look

    for layer in lm.base_model.layers:
        attention = layer.self_attn
        attention.k_proj.weight.copy_(nn.init.orthogonal_(attention.q_proj.weight, MATCH_GAIN))
        attention.o_proj.weight.copy_(nn.init.orthogonal_(attention.v_proj.weight, COPY_GAIN).T)


def _looks(model: Lasar, pictures: Pictures) -> Tensor:
    """What each class adds to a token that shows it, by ridge regression: [classes, reasoner width], at unit scale."""
    chosen = torch.randint(len(pictures.frames), (PICTURES,))
    tokens = model.projector(model.fusion(model.encode(pictures.frames[chosen]))).detail.cpu()
    shares = F.adaptive_avg_pool1d(pictures.classes[chosen].mT, tokens.shape[1]).mT.flatten(0, 1)
    tokens = (tokens - tokens.mean(0)).flatten(0, 1)
    looks = torch.linalg.solve(shares.T @ shares + RIDGE * torch.eye(shares.shape[1]), shares.T @ tokens)
    return (F.normalize(looks) * looks.shape[1] ** 0.5).to(model.device)
