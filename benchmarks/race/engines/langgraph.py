"""LangGraph: one node that loops, with each checkpoint stored before the next step. It has no queue."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypedDict

from adapters import is_postgres
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from . import effect


class State(TypedDict):
    number: int


class LangGraph:
    def __init__(self, database: str) -> None:
        self.stack = ExitStack()
        kind = PostgresSaver if is_postgres(database) else SqliteSaver
        self.saver = self.stack.enter_context(kind.from_conn_string(database))
        self.saver.setup()

    def workflow(self, numbers: range) -> Callable[[], int]:
        graph = StateGraph(State)
        graph.add_node("mark", lambda state: {"number": effect(state["number"] + 1)})
        graph.add_edge(START, "mark")
        graph.add_conditional_edges("mark", lambda state: END if state["number"] == numbers[-1] else "mark")
        flow = graph.compile(checkpointer=self.saver)
        config = {"configurable": {"thread_id": str(numbers)}, "recursion_limit": len(numbers) + 10}
        return lambda: flow.invoke({"number": numbers.start - 1}, config, durability="sync")["number"]

    def close(self) -> None:
        self.stack.close()


def start(database: str, role: str) -> LangGraph:
    return LangGraph(database)
