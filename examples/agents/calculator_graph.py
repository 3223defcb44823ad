"""The task of calculator.py, with a LangGraph graph as the agent. It needs the langgraph extra."""

from typing import Any

from calculator import run
from langchain_core.language_models import BaseChatModel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from verl_like.agents.tools.calculator import calculator


def build(model: BaseChatModel) -> Any:
    """Build an ordinary ReAct graph. Nothing in it knows that the model is being trained."""
    with_tools = model.bind_tools([calculator])

    async def think(state: MessagesState) -> dict[str, Any]:
        return {"messages": await with_tools.ainvoke(state["messages"])}

    graph = StateGraph(MessagesState).add_node(think).add_node(ToolNode([calculator], handle_tool_errors=True))
    return (
        graph.add_edge(START, "think")
        .add_conditional_edges("think", tools_condition)
        .add_edge("tools", "think")
        .compile()
    )


if __name__ == "__main__":
    run("graph", f"+rollout.agent.graphs.calculator={__file__}:build")
