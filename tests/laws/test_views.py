"""Any strides act as if the tensor were contiguous."""

from dataclasses import replace

import pytest
import torch

from support.checks import LAYOUTS, converted, laid_out
from support.records import each_example


@pytest.mark.parametrize("layout", LAYOUTS)
@each_example()
def test_views_act_as_if_contiguous(example, layout, route):
    call = example(route.device)
    views = call.to(route.device).converted(lambda x: laid_out(x, layout))
    views = views.changed(**{name: views.tensors[name].resolve_neg() for name in call.written})
    views = views.changed(**{name: call.tensors[name].clone() for name in call.dense_rows})
    call.assert_like("strides", views)


@pytest.mark.parametrize("axis", [0, 1, 2])
@each_example(lambda call: call.wrt)
def test_expanded_inputs_act_as_if_contiguous(example, axis, route):
    def expanded(x):
        is_offsets = x.dim() == 1 and not x.is_floating_point()
        return x if is_offsets else x.narrow(min(axis, x.dim() - 1), 0, 1).expand_as(x)

    call = example(route.device)
    read = {name: x for name, x in call.tensors.items() if name not in call.written}
    call = call.changed(**converted(read, expanded))
    call.converted(torch.Tensor.contiguous).assert_like("strides", call)


@each_example(lambda call: call.wrt)
def test_the_expanded_gradient_of_a_sum_acts_as_if_contiguous(example, route):
    call = example(route.device)
    dense = replace(call, incoming=converted(call.incoming, torch.ones_like))
    ones = converted(call.incoming, lambda x: x.new_ones(()).expand_as(x))
    dense.assert_like("strides", replace(call, incoming=ones))
