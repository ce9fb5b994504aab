"""The record of rescues is stored data, so its format is spelled out here."""

import json

import pytest

from webhook.rescue.record import MOST_ENTRIES, Controller, Entry, read_record

UID, CHOSEN_AT = "0b9f3c1e-6f0a-4c57-9d38-2a1f5e7c8d90", 1798761600
STORED = (
    '{"version":1,"controller":{"kind":"ReplicaSet","namespace":"shop","name":"web-5d8f7c9b6"},'
    '"isSoft":true,"pod":"7d2e4a90-13bc-4f6e-8a55-c0ffee123456","deletions":[1798759800,1798761600]}'
)


def record_with(text):
    return read_record({"metadata": {"resourceVersion": "7"}, "data": {UID: text}})


def test_an_entry_is_read_and_written_in_this_format():
    entry = Entry(
        controller=Controller(kind="ReplicaSet", namespace="shop", name="web-5d8f7c9b6"),
        is_soft=True,
        pod="7d2e4a90-13bc-4f6e-8a55-c0ffee123456",
        deletions=[CHOSEN_AT - 1800, CHOSEN_AT],
    )
    assert record_with(STORED).entries == {UID: entry}
    assert entry.text() == STORED
    assert entry.ended().text() == STORED.replace("true", "false")


def test_an_entry_ends_an_hour_after_its_last_deletion():
    record = record_with(STORED)
    assert (record.softened(CHOSEN_AT + 3599), record.removable(CHOSEN_AT + 3599)) == ({UID}, [])
    assert (record.softened(CHOSEN_AT + 3600), record.removable(CHOSEN_AT + 3600)) == (set(), [UID])
    assert record.entries[UID].recent_deletions(CHOSEN_AT + 1800) == [CHOSEN_AT]


def test_a_later_release_may_add_a_field_or_keep_a_format_of_its_own():
    with_a_new_field = record_with(json.dumps(json.loads(STORED) | {"pools": ["g5"]}))
    assert with_a_new_field.softened(CHOSEN_AT) == {UID}
    later = record_with('{"version": 2}')
    assert (later.entries, later.removable(CHOSEN_AT), later.size) == ({}, [], 1)


@pytest.mark.parametrize(
    "text", ["", "{", "[]", "7", '{"version": "1"}', '{"version": 1}', STORED.replace("1798", "x")]
)
def test_a_damaged_entry_softens_nothing_and_is_removed(text):
    record = record_with(text)
    assert (record.softened(CHOSEN_AT), record.removable(CHOSEN_AT)) == (set(), [UID])


def test_a_full_record_fits_a_configmap():
    longest = Controller(kind="ReplicationController", namespace="n" * 63, name="n" * 253)
    entry = Entry(controller=longest, is_soft=False, pod=UID, deletions=[CHOSEN_AT] * 5)
    assert MOST_ENTRIES * len(UID + entry.text()) < 2**20
