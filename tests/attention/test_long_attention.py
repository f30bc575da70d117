"""Attention on long examples: the reference's result, in memory that is linear in the tokens."""

import pytest
import reference
import tiny
import torch
from model.test_exactness import assert_packs_exactly, with_prefixes
from reference import assert_equal

from hf_pack import DataCollatorForPacking
from hf_pack.attention import portable
from hf_pack.attention.portable import Scoring
from hf_pack.attention.segments import FULL, Segments
from hf_pack.training.counting import allocator_peak


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(portable, "is_long", lambda *_: True)
    monkeypatch.setattr(portable, "MOST_QUERIES", 3)


@pytest.mark.parametrize(
    ("family", "head", "t4"),
    [
        *((family, "causal", False) for family in ("mistral", "gemma2", "gpt_oss", "llama4_text")),
        *((family, "causal", True) for family in ("mistral", "llama4_text")),  # the others never copy their keys
        ("modernbert", "masked", False),
        ("t5", "seq2seq", False),
    ],
)
def test_blocks_give_the_reference(family, head, t4, small_blocks, monkeypatch):
    monkeypatch.setattr(portable, "NATIVE_GQA", () if t4 else ("cpu",))
    examples = with_prefixes() if head == "causal" else tiny.examples(head=head)
    assert_packs_exactly(tiny.model(family, head), examples, head, share_prefixes=True)


@pytest.mark.parametrize("scoring", [Scoring(None, FULL, dropout=0.4), Scoring(None, (4, 0), dropout=0.4, softcap=2.0)])
def test_backward_drops_what_forward_dropped(scoring, small_blocks):
    def attend(*tensors):
        torch.manual_seed(0)
        return portable.attend(*tensors, Segments([7, 5]), scoring)

    tensors = [torch.randn(12, 1, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(attend, tensors, eps=1e-3, atol=1e-3, fast_mode=True)


def peak(model, length, shared):
    (long,) = tiny.examples([length])
    starts = [{name: ids[: length // 10] + end for name, ids in long.items()} for end in ([5] * 5, [4])]
    collator = DataCollatorForPacking(model=model, share_prefixes=shared)
    model(**collator(tiny.examples())).loss.backward()  # verifies it, and makes its gradients
    batch = collator([long, *starts])
    assert (batch["pack"].sharing is not None) is shared
    return allocator_peak(lambda: model(**batch).loss.backward())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 300}),
        ("gemma2", {"layer_types": ["full_attention"]}),
        ("gpt_oss", {"layer_types": ["full_attention"]}),
        ("llama", {"attention_dropout": 0.1}),
    ],
    ids=["shared", "window", "softcap", "sinks", "dropout"],
)
def test_twice_the_tokens_take_twice_the_memory(family, settings):
    model = tiny.model(family, num_hidden_layers=1, max_position_embeddings=2048, **settings).train()
    assert peak(model, 2000, True) < 2.1 * peak(model, 1000, True)


def test_sharing_a_prefix_takes_no_more_than_not_sharing_it(monkeypatch):
    monkeypatch.setitem(portable.BLOCK_ENTRIES, "cpu", 2**16)
    model = tiny.model(max_position_embeddings=2000).train()
    assert peak(model, 2000, True) < 1.1 * peak(model, 2000, False)


def test_a_long_example_with_a_shared_prefix_gives_the_reference():
    model, (long,) = tiny.model(max_position_embeddings=700), tiny.examples([700])
    examples = [{name: ids[:70] + [4, 4] for name, ids in long.items()}, long]
    loss = model(**DataCollatorForPacking(model=model, share_prefixes=True)(examples)).loss
    assert_equal(reference.gradients(model, loss), reference.gradients(model, reference.mean_loss(model, examples)))
