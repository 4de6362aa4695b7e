"""More faults for `FAULTS`: in `select`, and in indices for each KV head."""

import dataclasses
import math

import torch

from hal_conformance._clauses import Clause
from tests.conformance.broken import attend_with, changed_attention, changed_step, fault


@fault(Clause.HEAD_INDICES, "attend/head_indices-*", "attend")
def first_heads_indices_for_all(self, attend, call):
    if call.indices is not None and call.indices.ndim == 3:
        call.indices = call.indices[:, 0]
    attend(call)


@fault(Clause.SELECT, "select/*", "_key_scores")
def relu_after_the_sum_over_heads(self, scores, call, token, tiles):
    return (torch.cat(tiles) @ call.q[token].float().T @ call.weights[token]).relu() * self.scale


@fault(Clause.SELECT, "select/*", "select_keys")
def weights_taken_as_positive(self, select, call):
    select(dataclasses.replace(call, weights=call.weights.abs()))


@fault(Clause.SELECT, "select/negative-scale-*", "select_keys")
def scale_left_out_as_it_changes_no_order(self, select, call):
    attend_with(self, select, call, scale=1.0)


@fault(Clause.SELECT, "select/float32-*", "select_keys")
def last_head_left_out(self, select, call):
    select(dataclasses.replace(call, q=call.q[:, :-1], weights=call.weights[:, :-1]))


@fault(Clause.SELECT, "select/long", "_best")
def scores_ranked_in_16_bits(self, best, scores, positions):
    return best((scores + 64).bfloat16().float(), positions)


@fault(Clause.SELECT, "select/long", "_best")
def positions_kept_in_16_bits(self, best, scores, positions):
    return best(scores, positions % 2**16)


@fault(Clause.SELECT, "select/*-mixed", "select_keys")
def later_keys_chosen(self, select, call):
    changed_attention(self, select, call, causal=False)


@fault(Clause.SELECT, "select/window-*", "select_keys")
def window_one_key_short(self, select, call):
    changed_attention(self, select, call, window=self.attention.window and self.attention.window - 1)


@fault(Clause.SELECT, "select/groups-*", "select_keys")
def ranges_ignored_in_selection(self, select, call):
    changed_step(self, select, call, key_ranges=None)


@fault(Clause.SELECT, "select/mask-float-*", "select_keys")
def float_mask_only_hides(self, select, call):
    select(dataclasses.replace(call, mask=call.mask != -math.inf))


@fault(Clause.SELECT, "select/top-64-*", "select_keys")
def filled_with_the_first_key(self, select, call):
    select(call)
    call.out.clamp_(min=0)


@fault(Clause.SELECT_TIES, "select/ties-*", "_best")
def ties_go_to_the_later_key(self, best, scores, positions):
    return best(scores.flip(0), positions.flip(0))


@fault(Clause.SELECT_TIES, "select/ties-*", "_best")
def nan_scores_ranked_by_chance(self, best, scores, positions):
    return best(scores.where(~scores.isnan(), torch.arange(len(scores), dtype=torch.float32)), positions)


@fault(Clause.SELECT_TIES, "select/splits-*", "_key_scores")
def decode_adds_in_another_order(self, scores, call, token, tiles):
    if self.step.tokens == 1:
        call, tiles = dataclasses.replace(call, q=call.q.flip(2)), [tile.flip(1) for tile in tiles]
    return scores(call, token, tiles)
