"""Asks Prometheus for the prices that Karpenter's AWS provider has got from AWS.

Karpenter has a series for each instance type, capacity type and zone. Not each is a price in dollars:

- It gives 0 where it has no price, and next to 0 for reserved capacity, so that it uses a reservation first.
- Until it has got the spot prices, it repeats the on-demand ones.
- In China, AWS's prices are in yuan.
"""

import math
import time

from webhook.capacity.offerings import CapacityType, Offering
from webhook.capacity.prices import Prices
from webhook.cost.prometheus import Prometheus, Sample, Unanswered

METRIC = "karpenter_cloudprovider_instance_type_offering_price_estimate"

_PATIENCE_SECONDS = 10.0
# The range bridges a restart of Karpenter. If two of its pods differ, the higher may be a repeated on-demand price.
_QUERY = f"min by (instance_type, capacity_type, zone, exported_zone) (last_over_time({METRIC}[15m]) > 0)"


def with_karpenters_prices(prices: Prices, prometheus: Prometheus | None) -> Prices:
    """Return the prices with Karpenter's present ones added, or with the reason why Prometheus gave none."""
    if prometheus is None:
        return prices
    try:
        samples = prometheus.query(_QUERY, at=time.time(), deadline=time.monotonic() + _PATIENCE_SECONDS)
    except Unanswered as error:
        return prices._replace(karpenter_failure=f"Prometheus at {prometheus.url} failed: {error}")
    return prices._replace(karpenter=_true_prices(samples))


def _true_prices(samples: list[Sample]) -> dict[Offering, float]:
    hourly: dict[Offering, float] = {}
    for labels, value in samples:
        # If the scrape's target has a zone of its own, Prometheus puts "exported_" before the series' label.
        zone = labels.get("exported_zone") or labels.get("zone", "")
        capacity_type = labels.get("capacity_type")
        is_in_dollars = bool(zone) and not zone.startswith("cn-") and math.isfinite(value)
        if is_in_dollars and capacity_type in (CapacityType.ON_DEMAND, CapacityType.SPOT):
            hourly[Offering(labels.get("instance_type", ""), CapacityType(capacity_type), zone=zone)] = value

    # Where a spot price does equal the on-demand one, this only turns it into an estimate of the same amount.
    for offering in [offering for offering in hourly if offering.capacity_type is CapacityType.SPOT]:
        if hourly[offering] == hourly.get(offering._replace(capacity_type=CapacityType.ON_DEMAND)):
            del hourly[offering]
    return hourly
