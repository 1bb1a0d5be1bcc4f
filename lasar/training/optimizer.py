"""Muon for weight matrices and AdamW for the rest, on one schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

WARM_UP, COOL_DOWN = 0.02, 0.5  # shares of the run
MOMENTUM = 0.9
WEIGHT_DECAY = 0.05
MAX_SKIPS_IN_A_ROW = 10
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Muon's polynomial, which pushes every singular value towards 1


class Optimizer:
    """Updates the trainable parameters of `module`, for a run of `steps`. Those in `matrices` follow Muon.

    `torch.optim.Muon` iterates in bfloat16, a matrix at a time, which is slow on most CPUs. Here matrices of one shape
    share each float32 product.
    """

    def __init__(
        self,
        module: nn.Module,
        matrices: Iterable[Tensor],
        *,
        steps: int,
        learning_rate: float,
        weight_decay: float = 0.0,
    ) -> None:
        """`weight_decay` is AdamW's, and spares biases and gains. Muon has its own."""
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in module.named_parameters() if parameter.requires_grad
        }
        self.parameters = list(self._names)
        self.steps, self.learning_rate = steps, learning_rate
        self.taken = self.skipped_in_a_row = 0
        self.rate = self.gradient_norm = 0.0  # of the last step
        self._pending: list[Tensor] = []  # the losses whose gradients the parameters hold
        self._alike: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in matrices:
            if matrix.requires_grad:
                self._alike[matrix.shape].append(matrix)
        self._momenta = {shape: torch.stack(alike).detach().flatten(2).zero_() for shape, alike in self._alike.items()}

        muon = {matrix for alike in self._alike.values() for matrix in alike}
        others = [parameter for parameter in self.parameters if parameter not in muon]
        by_decay = defaultdict(list)
        for parameter in others:
            by_decay[weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
        groups = [{"params": parameters, "weight_decay": decay} for decay, parameters in by_decay.items()]
        self._adam = torch.optim.AdamW(groups, betas=(MOMENTUM, 0.98), fused=True)
        for parameter in others:  # AdamW would wait for its first step, and leave nothing for a resumed run to fill
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def state(self) -> dict[str, Tensor]:
        """The optimizer's own tensors, not copies, by the names of their parameters."""
        states = dict(self._adam.state)
        for shape, alike in self._alike.items():
            states |= {matrix: {"momentum": own} for matrix, own in zip(alike, self._momenta[shape], strict=True)}
        return {f"{self._names[owner]}.{key}": value for owner, state in states.items() for key, value in state.items()}

    def accumulate(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to that of the coming `step`."""
        if not self._pending:
            for parameter in self.parameters:
                parameter.grad = None
        loss.backward()
        self._pending.append(loss.detach())

    def step(self, loss: Tensor) -> bool:
        """Descend `loss` and any accumulated ones, unless a loss or gradient is not finite. Returns whether it did."""
        self.accumulate(loss)
        losses, self._pending = self._pending, []
        self.gradient_norm = whole(nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)).item()
        if not math.isfinite(self.gradient_norm + sum(map(float, losses))):
            self.skipped_in_a_row += 1
            if self.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
                raise FloatingPointError(f"training diverged: {MAX_SKIPS_IN_A_ROW} losses in a row were not finite")
            return False
        self.skipped_in_a_row = 0
        done, self.taken = self.taken / self.steps, self.taken + 1
        self.rate = self.learning_rate * min(self.taken / (WARM_UP * self.steps), 1, (1 - done) / COOL_DOWN)
        for group in self._adam.param_groups:
            group["lr"] = self.rate
        self._adam.step()
        self._muon(self.rate)
        return True

    @torch.no_grad()
    def _muon(self, rate: float) -> None:
        for shape, alike in self._alike.items():
            gradients = torch.stack([matrix.grad for matrix in alike]).flatten(2)  # type: ignore[misc]
            momentum = self._momenta[shape].lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonalize(gradients.lerp_(momentum, MOMENTUM))
            size = 0.2 * max(updates.shape[1:]) ** 0.5  # that of Adam's updates, so that one rate serves both
            for matrix, update in zip(alike, updates, strict=True):
                matrix.mul_(1 - rate * WEIGHT_DECAY).sub_(update.reshape(shape), alpha=rate * size)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that FSDP may have sharded. Every process must make the call."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Roughly U·Vᵀ of each matrix U·S·Vᵀ in [B,M,N]."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
