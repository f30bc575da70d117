"""Planners: nothing lost, nothing twice, nothing over capacity, same seed same plan."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_pack import plan_packs, profile_packing
from hf_pack.planning.passes import compute_cost, split_into_passes
from hf_pack.planning.prefixes import find_sharing
from hf_pack.planning.sampler import Batching, PackSampler, pack_stream

quick = settings(max_examples=60, deadline=None, derandomize=True)
some_lengths = st.lists(st.integers(1, 50), min_size=1, max_size=120)
orders = st.sampled_from(["random", "sequential", "group_by_length", "batch_rebalance"])


def flat(packs):
    return [index for pack in packs for index in pack]


def natural_lengths(count, longest=1024, seed=0):
    return np.clip(np.random.default_rng(seed).lognormal(5, 0.8, count).astype(int), 1, longest)


@quick
@given(some_lengths, st.integers(50, 400), st.integers(0, 99))
def test_a_plan_holds_each_example_once_within_capacity(lengths, capacity, seed):
    plan = plan_packs(lengths, capacity, seed=seed)
    assert sorted(flat(plan)) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in pack) <= capacity for pack in plan)
    assert list(plan) == list(plan_packs(lengths, capacity, seed=seed))
    assert len(plan) == len(plan_packs(lengths, capacity, seed=seed + 1))


@pytest.mark.parametrize(
    ("count", "longest", "capacity"),
    [(300_000, 512, 512), (300_000, 1024, 131072), (300_000, 1, 1), (70_000, 3, 10**7)],
)
def test_large_plans_are_complete_and_full(count, longest, capacity):
    lengths = natural_lengths(count, longest)
    plan = plan_packs(lengths, capacity)
    assert np.array_equal(np.sort(flat(plan)), np.arange(len(lengths)))
    assert plan.totals(lengths).max() <= capacity
    assert len(plan) <= np.ceil(lengths.sum() / capacity * 1.005)


@pytest.mark.parametrize("count", [300, 100_000])
def test_packs_differ_between_seeds_and_carry_no_trend(count):
    lengths = natural_lengths(count)
    first, second = (plan_packs(lengths, 1024, seed=seed) for seed in (0, 1))
    assert len({frozenset(pack) for pack in first} & {frozenset(pack) for pack in second}) < 0.2 * len(first)
    trend = np.corrcoef(np.arange(len(first)), [lengths[pack].max() for pack in first])[0, 1]
    assert abs(trend) < 3 / np.sqrt(len(first))


@pytest.mark.parametrize(
    ("lengths", "capacity", "message"),
    [
        ([3, 9], 8, "Example 1 has 9 tokens but capacity is 8"),
        ([3, 0], 8, "Example 1 has length 0"),
        ([1.5], 8, "integers"),
        ([1], 0, "positive"),
    ],
)
def test_bad_lengths_are_named(lengths, capacity, message):
    with pytest.raises(ValueError, match=message):
        plan_packs(lengths, capacity)


def test_no_lengths_make_no_packs():
    assert list(plan_packs([], 8)) == []


@quick
@given(some_lengths, st.integers(1, 4), st.integers(1, 3), st.none() | st.integers(1, 7), orders, st.integers(0, 3))
def test_an_update_holds_the_same_examples_on_any_number_of_ranks(lengths, ranks, accumulation, examples, order, epoch):
    def updates(ranks, accumulation):
        found = {}
        for rank in range(ranks):
            batching = Batching(64, examples, order, accumulation=accumulation, rank=rank, ranks=ranks, hidden_size=8)
            sampler = PackSampler(np.array(lengths), batching)
            sampler.set_epoch(epoch)
            assert len(draws := list(sampler)) == len(sampler)
            for step, draw in enumerate(draws):
                found.setdefault(step // accumulation, []).extend(draw.indices)
        return [sorted(update) for update in found.values()]

    spread = updates(ranks, accumulation)
    assert sorted(flat(spread)) == list(range(len(lengths)))
    if not (examples and order == "group_by_length"):  # whose groups depend on the accumulation, as they do unpacked
        assert spread == updates(1, ranks * accumulation)


def test_64_ranks_get_equal_work():
    lengths = natural_lengths(20_000)
    costs = compute_cost(lengths, 576)
    firsts = [
        next(iter(PackSampler(lengths[:6000], Batching(4096, rank=rank, ranks=64, hidden_size=576))))
        for rank in range(0, 64, 7)
    ]
    work = np.array([costs[draw.indices].sum() for draw in firsts])
    assert work.max() / work.mean() < 1.01


@quick
@given(some_lengths, st.integers(1, 40), st.none() | st.integers(1, 7), st.sampled_from(["random", "sequential"]))
def test_a_stream_is_packed_whole_with_a_bounded_buffer(lengths, buffer, examples, order):
    read, seen = [], []
    source = (read.append(index) or index for index in range(len(lengths)))
    for pack in pack_stream(source, lengths.__getitem__, Batching(64, examples, order), buffer):
        assert len(read) - len(seen) <= buffer + 64
        assert examples or sum(lengths[index] for index in pack) <= 64
        seen += pack
    assert sorted(seen) == list(range(len(lengths)))


texts = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14).map(np.array), min_size=1, max_size=12)


@quick
@given(texts)
def test_a_shared_position_stands_for_an_identical_prefix(texts):
    if (sharing := find_sharing(texts)) is not None:
        prefixes = [tuple(text[: position + 1]) for text in texts for position in range(len(text))]
        assert [prefixes[position] for position in sharing.kept[sharing.source]] == prefixes
        assert min(sharing.queries) >= 1 and sum(sharing.queries) == len(sharing.kept) < len(prefixes)


@quick
@given(texts, st.integers(1, 40), st.booleans())
def test_passes_hold_each_example_once_within_the_limit(texts, limit, sharing):
    passes = split_into_passes(np.array([len(text) for text in texts]), limit, texts if sharing else None)
    assert sorted(flat(passes)) == list(range(len(texts)))
    assert sharing or all(len(group) == 1 or sum(len(texts[at]) for at in group) <= limit for group in passes)


def test_the_automatic_ratio_is_the_highest_without_waste():
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    report = profile_packing([10] * 900 + [500] * 100, max_length=512)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert (report.packing_ratio, report.waste) == (1000 / 116, 0) and report.padding == pytest.approx(
        1 - 59_000 / (116 * 512)
    )
    assert all((row.waste > 0) == (row.packing_ratio > report.packing_ratio) for row in report.candidates)


def test_the_profile_compares_with_padding_and_grouping():
    report = profile_packing(natural_lengths(5000), max_length=1024, batch_size=8)
    assert report.padding < 0.02 < report.grouped_padding < 0.15 < 0.5 < report.unpacked_padding
    assert profile_packing([3, 4, 5, 6, 7], max_length=512).packing_ratio == 5
    assert profile_packing([12] * 4200, max_length=512).packing_ratio == 42


def test_the_profile_prints_as_a_table():
    header, unpacked, _, *packed = str(profile_packing([12] * 4200, max_length=512)).splitlines()[1:]
    assert header.split() == ["ratio", "padding", "waste", "overflow"]
    assert unpacked == "no packing        1.00     0.0%"
    assert "packed (auto)    42.00     1.6%   0.0%      0.0%" in packed
