"""What the origin may hold of a file under the rule `log`."""


def assert_log(text, writers, sent=None, cuts=0):
    """`writers` has, for each node, the lines that it appended; no two are alike. `text` must have
    the first lines of each, whole, once and in order, and at least `sent[node]` of them (by default
    all). It may end in the start of a line that is not due yet, as a batch under way does. Up to
    `cuts` more such starts may lie before a line of another node."""
    __tracebackhide__ = True
    sent = sent or [len(lines) for lines in writers]
    found = [0] * len(writers)

    def next_lines():
        return [(node, lines[found[node]]) for node, lines in enumerate(writers)
                if found[node] < len(lines)]

    *whole, tail = text.split(b"\n")
    for number, line in enumerate(each + b"\n" for each in whole):
        node, expected = next(((node, expected) for node, expected in next_lines()
                               if line.endswith(expected)), (None, None))
        assert expected, f"line {number + 1} of the log, {line}, is no node's next line"
        if fragment := line[:-len(expected)]:
            cuts -= 1
            assert cuts >= 0 and any(other != node and cut.startswith(fragment)
                                     for other, cut in next_lines()), \
                f"line {number + 1} of the log, {line}, is torn"
        found[node] += 1
    assert not tail or any(line.startswith(tail) for _, line in next_lines()), \
        f"the log ends in {tail}, which starts no node's next line"
    assert all(have >= due for have, due in zip(found, sent)), \
        f"the log has {found} of its nodes' lines, but {sent} were sent"
