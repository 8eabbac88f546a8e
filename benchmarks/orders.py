"""The order that `chain_model` passes around, for us and for the peers."""

from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

from pydantic import BaseModel


class Line(BaseModel):
    sku: str
    count: int
    price: Decimal


class Order(BaseModel):
    id: int
    placed: datetime
    lines: list[Line]


def order(number, whole=Order, line=Line):
    lines = [line(sku=f"sku-{n:05}", count=n + 1, price=Decimal(f"{n}9.95")) for n in range(10)]
    placed = datetime(2025, 6, 1, 12, 30, 15, 250_000, ZoneInfo("Europe/Berlin"))
    return whole(id=number, placed=placed, lines=lines)


def advanced(given):
    """What each activity does."""
    given.id += 1
    return given
