"""What a GPU needs of the model: checked on the meta device everywhere, and on CUDA where there is one."""

import json

import pytest
import torch
from small_model import COLOURS, random_episode, random_frames, small_config, small_model, streamed_logits
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import model_budget, model_streaming
from benchmarks.model import main
from benchmarks.model_presets import ARCHITECTURES, shrunken
from lasar import Agent
from lasar.model import Lasar, Objective, Stream, load_model, save_model
from lasar.model.compaction import compact

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class NothingFromTheHost(TorchDispatchMode):
    """Meta tensors already refuse to be read. This also refuses copies to them, which a CUDA graph cannot hold."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert function is not torch.ops.aten.lift_fresh.default
        assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("preset", ARCHITECTURES)
def test_a_step_never_involves_the_host(preset):
    if preset == "paper":
        pytest.importorskip("vggt")
    stream = Stream(Lasar(shrunken(ARCHITECTURES[preset]), device="meta", trainable=False), size=2)
    with torch.no_grad(), NothingFromTheHost():
        stream._advance(decide=True)


def test_the_training_pass_keeps_to_the_models_device():
    episodes = [random_episode(small_model(), 7, seed) for seed in range(2)]
    outputs = small_model(small_config(tokens_per_pass=200), device="meta")(episodes)
    (outputs.action_logits.sum() + outputs.answer_logits.sum()).backward()
    assert all(value.is_meta for value in vars(outputs).values() if isinstance(value, torch.Tensor))


def test_the_benchmark_rehearses(tmp_path):
    main(["--shrunken", "--preset", "slim", "--quantization", "bf16", "--steps", "31", "--out", str(tmp_path / "out")])
    rows = json.loads((tmp_path / "out").read_text())
    assert rows["shrunken slim step bf16"]["ms at step 31"] > 0
    assert rows["shrunken slim train bf16 LoRA"]["steps/s"] > 0


def test_the_streaming_benchmark_rehearses():
    assert model_streaming.main(["time", "--shrunken", "--steps", "31", "--rounds", "1"])["ms at step 31"] > 0
    assert model_streaming.main(["memory", "--shrunken", "--steps", "2"])["MB at step 2"] > 0


@pytest.mark.parametrize(("preset", "weights", "inference_limit"), [("slim", 494e6, 3e9), ("paper", 7.62e9, 7e9)])
def test_the_presets_build_at_full_size_and_fit_their_budgets(preset, weights, inference_limit):
    if preset == "paper":
        pytest.importorskip("vggt")
    config = ARCHITECTURES[preset]
    assert model_budget.build(config, trainable=False).reasoner.lm.num_parameters() == pytest.approx(weights, rel=0.01)
    assert model_budget.inference(config, nf4=True)[model_budget.CARD] < inference_limit
    assert model_budget.training(config)[model_budget.CARD] < 40e9


@needs_cuda
def test_cuda_graph_steps_match_the_cpu_through_resets_and_questions():
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions default to TF32
        streams = [Stream(small_model(device=device), 2) for device in ("cpu", "cuda")]
    assert streams[1]._graph is not None
    for step, frames in enumerate(random_frames(40).unflatten(0, (20, 2))):
        results = []
        for stream in streams:
            if step == 6:
                stream.reset(1, "go to the kitchen")
            results.append([stream.step(frames, [step % 4, 1]), stream.score(step % 2, "what colour?", COLOURS)])
        assert_close(*results, atol=1e-3, rtol=1e-3, check_device=False)


@needs_cuda
def test_cuda_graph_steps_leave_waiting_questions_their_own_frames():
    stream, alone = Stream(small_model(device="cuda")), []
    questions = [("what colour?", COLOURS), ("which room?", None)]
    for frame in random_frames(8):
        stream.step(frame[None], [1])
        stream.ask_later(0, questions)
        alone += [stream.ask(0, *asked) for asked in questions]
    assert stream.answers(0) == alone


@needs_cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
def test_cuda_gradients_match_the_cpu(dtype, tolerance):
    episodes = [random_episode(small_model(), 19, seed) for seed in range(2)]
    gradients = []
    for device, precision in (("cpu", "float32"), ("cuda", dtype)):
        model = small_model(small_config(dtype=precision, tokens_per_pass=300), device=device)
        model.reasoner.enable_gradient_checkpointing()
        model.reasoner.train()
        total, terms, _ = Objective(model)(model(episodes))
        assert total.isfinite()
        sum(term for name, term in terms.items() if name != "crl").backward()  # its samples differ between devices
        gradients.append(torch.cat([value.grad.cpu().flatten() for value in model.parameters() if value.requires_grad]))
    assert (gradients[1] - gradients[0]).norm() / gradients[0].norm() < tolerance


@needs_cuda
@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_cuda_quantized_loading_acting_and_export(tmp_path, quantization):
    shape = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 12, "initializer_range": 0.02}
    save_model(small_model(small_config(4, shape, dtype="bfloat16")), tmp_path / "whole")
    whole_bytes = (tmp_path / "whole/reasoner/model.safetensors").stat().st_size
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = load_model(tmp_path / "whole", device="cuda", quantization=quantization)
    assert torch.cuda.max_memory_allocated() - before < 0.9 * whole_bytes

    logits = streamed_logits(model)
    assert_close(logits, streamed_logits(model, graph=False), atol=5e-3, rtol=0)
    save_model(model, tmp_path / "exported")
    assert_close(streamed_logits(load_model(tmp_path / "exported", device="cuda")), logits, atol=5e-3, rtol=0)
    agent = Agent.from_pretrained(tmp_path / "exported")
    agent.step(random_frames(1)[0])
    assert agent.ask("what colour?", COLOURS) in COLOURS
    assert isinstance(agent.ask("what colour?"), str)


@needs_cuda
def test_cuda_compaction_frees_a_block_that_a_small_weight_holds():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(2**30, dtype=torch.uint8, device="cuda")  # as Transformers does before it loads
    layer = torch.nn.Linear(4096, 4096, device="cuda")
    weight = layer.weight.detach().cpu()
    compact(layer, layer.weight.device)
    assert torch.cuda.memory_reserved() - before < 2**28
    assert layer.weight.is_cuda and torch.equal(layer.weight.cpu(), weight)
