import json

import wit_world
from wit_world.imports import metrics, orders, settings, state, topics
from wit_world.imports.types import Delivery, Description, Envelope, Rejection


class WitWorld(wit_world.WitWorld):
    def describe(self) -> Description:
        return Description("example", "0.1.0", consumes=["placed"], publishes=["counted"], shapes=[])

    def check(self, settings: str) -> list[str]:
        return []

    def handle(self, delivery: Delivery, payload: topics.Payload) -> topics.Decision:
        if not isinstance(payload, topics.Payload_Placed):
            return topics.Decision_Ack()
        order = payload.value
        if order.items > json.loads(settings.get() or "{}")["most_items"]:
            return topics.Decision_Reject(Rejection("too many items", False, [], None))
        key = f"total/{order.customer}"
        total = json.loads(state.get(key) or "0") + order.items
        state.put(key, json.dumps(total))
        metrics.add("orders", 1)
        counted = topics.Payload_Counted(orders.Counted(order.customer, total))
        envelope = Envelope(None, order.customer, None, delay_ms=0, metadata=[])
        return topics.Decision_Publish([topics.Outgoing(counted, envelope)])
