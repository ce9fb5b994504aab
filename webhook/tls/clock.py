"""The time by which certificates are judged: the API server's, since it is the one that checks them."""

import time
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from webhook.cluster.client import Cluster
from webhook.log import log

_TOLERANCE = timedelta(minutes=1)  # a Date header has whole seconds, and takes a while to arrive


class Clock:
    def __init__(self, cluster: Cluster | None = None) -> None:
        self._cluster = cluster
        self._differs = False

    def own(self) -> datetime:
        return datetime.now(UTC)

    def now(self) -> datetime:
        """This machine's time, unless the API server's is known and far from it."""
        own, theirs = self.own(), self._api_servers()
        if theirs is None or abs(own - theirs) <= _TOLERANCE:
            self._differs = False
            return own
        if not self._differs:
            self._differs = True
            log("warning", "clock-differs", api_server_time=theirs, effect="certificates follow the API server's time")
        return theirs

    def is_behind(self) -> bool:
        return self.now() - self.own() > _TOLERANCE

    def _api_servers(self) -> datetime | None:
        if not (self._cluster and self._cluster.last_date):
            return None
        header, heard_at = self._cluster.last_date
        try:
            return parsedate_to_datetime(header).replace(tzinfo=UTC) + timedelta(seconds=time.monotonic() - heard_at)
        except (ValueError, OverflowError):
            return None
