"""The parts of the bill's benchmark that need no cluster."""

import pytest

from benchmarks.bill import main, ratio, types_named
from benchmarks.jobs import HOUR, Job, floor, generated, read_jobs, strays
from tests.builders import EXAMPLES
from webhook.errors import InputError

G5, EIGHT = types_named("g5"), types_named("g5.48xlarge")


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "jobs.csv").write_text(text, encoding)
        return read_jobs(str(tmp_path / "jobs.csv"), G5)

    return write_and_read


def test_a_seed_gives_the_same_mix_each_time():
    jobs = [job for seed in range(20) for job in generated(seed)]
    assert generated(1) == generated(1) != generated(2)
    assert sum(job.gpus > 1 for job in jobs) / len(jobs) == pytest.approx(0.2, abs=0.03)
    assert max(job.arrives + job.seconds for job in jobs + strays(1)) == pytest.approx(10 * HOUR)


def test_the_floor_is_the_cheapest_share_of_a_node():
    one, hungry, stray = Job(0, 2 * HOUR, 1, 1, 1024), Job(0, HOUR, 1, 95.725, 1024), Job(0, HOUR, 0, 1, 1024)
    assert floor([one, stray], G5) == pytest.approx(2 * 1.006)  # a whole g5.xlarge
    assert floor([one], EIGHT) == pytest.approx(2 * 16.288 / 8)
    assert floor([hungry], EIGHT) == pytest.approx(16.288 / 2)  # half of its cores


def test_a_ratio_is_that_of_the_means():
    assert ratio([1, 9], [2, 10]) == "0.83 (0.50 to 0.90)"


def test_jobs_are_read_in_order_from_the_first(read):
    jobs = read("gpus,start,end,memory\n2,2030-01-01T01:00:00+00:00,2030-01-01 02:00,\n1,2030-01-01,2030-01-02,1Gi\n")
    assert jobs == [Job(0, 24 * HOUR, 1, 3, 1024), Job(HOUR, HOUR, 2, 6, 24576)]


def test_a_spreadsheets_file_reads_as_a_clean_one(read):
    saved = "Our jobs\r\n\r\nName;Start;End;GPUs;CPU\r\ntrain;100;160;1.0;500m\r\n;;;;\r\n"
    assert read(saved, "utf-16") == read("start,end,gpus,cpu\n0,60,1,0.5\n") == [Job(0, 60, 1, 0.5, 12288)]


def test_the_example_opens():
    assert len(read_jobs(str(EXAMPLES / "jobs.csv"), G5)) > 1


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("01/02/2030,01/03/2030,1", ":2: start: .* is not a time"),
        ("0,,1", ":2: end: "),
        ("60,0,1", "is before start"),
        ("0,2030-01-01,1", "both dates and seconds"),
        ("0,60,0.5", "gpus: .* is not a whole number"),
        ("0,60,1,-1", "cpu: "),
        ("0,60,1,4,16", "memory: .* with a unit"),
        ("0,60,9", "fits on none of g5"),
        ("0,60,0", "no job asks for a GPU"),
    ],
)
def test_a_bad_row_is_named(read, row, words):
    with pytest.raises(InputError, match=words):
        read(f"start,end,gpus,cpu,memory\n{row}\n")


@pytest.mark.parametrize(("types", "words"), [("g55", "is no NVIDIA type"), ("g5.xlarge", "fit on none of g5.xlarge")])
def test_wrong_types_stop_it_before_any_cluster_starts(types, words):
    with pytest.raises(SystemExit, match=words):
        main(["--types", types])
