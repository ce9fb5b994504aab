"""What a node costs an hour, and how an amount of money is written.

There are three sources. The user's file comes first, then what Karpenter has told Prometheus, and last the list prices
in the instance table. A price that isn't known to be for the node's capacity type and region is an estimate.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from webhook.capacity.instances import instance_table
from webhook.capacity.offerings import CapacityType, Offering
from webhook.capacity.price_file import PriceFile, read_price_file

HOURS_A_MONTH = 730

LIST_REGION = "us-east-1"
LIST_PRICES = f"on-demand list prices for {LIST_REGION} as of 2026-07-20, from Karpenter's AWS provider"


class PriceSource(StrEnum):
    FILE = "file"
    KARPENTER = "karpenter"
    BUILT_IN = "built-in"


class Price(NamedTuple):
    hourly: float  # in dollars
    source: PriceSource
    is_estimate: bool
    line: int | None = None  # of the user's file


class Prices(NamedTuple):
    file: PriceFile = PriceFile(path="", rows={})
    karpenter: Mapping[Offering, float] = {}  # its offerings name a zone, and no region
    karpenter_failure: str = ""  # why Prometheus gave none of Karpenter's prices, if it failed

    def of(self, offering: Offering) -> Price | None:
        """Return the offering's price. Where it has none of its own, the on-demand one stands in as an estimate."""
        if price := self._from_file(offering) or self._from_karpenter(offering):
            return price

        on_demand = offering._replace(capacity_type=CapacityType.ON_DEMAND)
        price = self._from_file(on_demand) or self._from_karpenter(on_demand) or _from_list(on_demand)
        if price and offering != on_demand:
            return price._replace(is_estimate=True)
        return price

    def of_new_node(self, instance_type: str, replacing: Offering) -> Price:
        """Return what a new node would cost at most, which is on demand. Its type must have a list price."""
        price = self.of(replacing._replace(instance_type=instance_type, capacity_type=CapacityType.ON_DEMAND))
        if price is None:
            raise LookupError(f"{instance_type} has no list price")
        return price

    def _from_file(self, offering: Offering) -> Price | None:
        row = self.file.row_for(offering)
        if row is None:
            return None
        # A row for every capacity type may well have been written with on-demand nodes in mind.
        is_discounted = offering.capacity_type in (CapacityType.SPOT, CapacityType.RESERVED)
        is_estimate = is_discounted and row.offering.capacity_type is None
        return Price(row.hourly, PriceSource.FILE, is_estimate, row.line)

    def _from_karpenter(self, offering: Offering) -> Price | None:
        hourly = self.karpenter.get(offering._replace(region=""))
        if hourly is None:
            return None
        return Price(hourly, PriceSource.KARPENTER, is_estimate=False)


def _from_list(on_demand: Offering) -> Price | None:
    instance = instance_table().get(on_demand.instance_type)
    if instance is None or not instance.usd_per_hour:
        return None
    return Price(instance.usd_per_hour, PriceSource.BUILT_IN, is_estimate=on_demand.region != LIST_REGION)


def load_prices(path: str | None = None) -> Prices:
    """Return the built-in prices, overridden by those in the file if one is given."""
    return Prices() if path is None else Prices(read_price_file(path))


def dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def rate(hourly: float) -> str:
    """Return an hourly cost in words, with what it comes to in a month."""
    return f"{dollars(hourly)} an hour, ${hourly * HOURS_A_MONTH:,.0f} a month"
