"""The sizes of the demo's runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """The size of a run, in steps and not seconds, so that a seed gives the same result on a busy machine."""

    picture_houses: int = 750
    encoder_steps: int = 1000
    expert_houses: int = 2500
    rounds: tuple[int, ...] = (900, 300, 300, 300)  # of training steps, with DAgger between them
    dagger_houses: int = 200
    batch_size: int = 6
    learning_rate: float = 3.5e-3  # at 1e-2 the answers fall apart
    test_houses: int = 200

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = min(value, default=0) if name == "rounds" else value
            if not (least > 0 or (least == 0 and name in ("encoder_steps", "dagger_houses"))):
                raise ValueError(f"a budget's {name} cannot be {value}")


LONG = Budget(2000, 3000, 12_000, (6000, *[2000] * 6), 1000, learning_rate=2.5e-3)


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be from 0 to {2**32 - 1}, got {seed}")
