import wit_world
from wit_world.imports import topics
from wit_world.imports.types import Delivery, Description


class WitWorld(wit_world.WitWorld):
    def describe(self) -> Description:
        return Description("example", "0.1.0", consumes=["batch"], publishes=[], shapes=[])

    def check(self, settings: str) -> list[str]:
        return []

    def handle(self, delivery: Delivery, payload: topics.Payload) -> topics.Decision:
        """An ack passes the message on, a hold keeps it back, and a reject ends its request."""
        return topics.Decision_Ack()
