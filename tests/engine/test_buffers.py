from gpumetrics.engine.streaming.buffers import SharedList


def test_append_to_shared_list_does_not_overwrite_sibling():
    parent = SharedList([1])
    first, second = parent.with_items(2, 3), parent.with_items(4)
    first_child, second_child = first.with_items(5), second.with_items(6)
    assert (parent.items, first.items, second.items) == ([1], [1, 2, 3], [1, 4])
    assert (first_child.items, second_child.items) == ([1, 2, 3, 5], [1, 4, 6])


def test_append_to_newest_shared_list_does_not_copy():
    parent = SharedList([1])
    assert parent.with_items(2).with_items(3)._shared is parent._shared
