"""`chain_model` on Temporal, whose workflow classes must be at the top of a module."""

from datetime import timedelta

from temporalio import activity, workflow
from temporalio.contrib.pydantic import pydantic_data_converter

from benchmarks.orders import Order, advanced

CLIENT = {"data_converter": pydantic_data_converter}


@activity.defn
async def step(order: Order) -> Order:
    return advanced(order)


@workflow.defn(name="orders")
class Orders:
    @workflow.run
    async def run(self, order: Order, steps: int) -> Order:
        for _ in range(steps):
            order = await workflow.execute_local_activity(
                step, order, start_to_close_timeout=timedelta(seconds=60)
            )
        return order
