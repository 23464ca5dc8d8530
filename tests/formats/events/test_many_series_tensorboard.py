from graphdbg.formats.events.reader import LogFolder
from graphdbg.formats.events.writer import EventWriter, encode_points
from graphdbg.model.history import MOST_SERIES, Point, Spread


def test_histograms_do_not_crowd_out_the_loss_and_a_remark_tells_of_the_limit(tmp_path):
    writer, histogram = EventWriter(tmp_path), Point(0, 1.0, Spread(0, 1, 1, (2,)))
    writer.add_summary(encode_points({f"w{k}": histogram for k in range(MOST_SERIES + 1)}), 0)
    writer.add_summary(encode_points({"loss": Point(0, 2.5)}), 0)
    writer.close()
    logs = LogFolder(tmp_path)
    logs.refresh()
    assert logs.history.series("loss").points == [Point(0, 2.5)]
    assert len(logs.history.tags) == MOST_SERIES + 1 and "subfolders" in logs.problems[0]
