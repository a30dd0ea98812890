"""One turn on its own, with no memory."""

from __future__ import annotations

from numpy.typing import ArrayLike

from mwi.dialogue.conversation import conversation
from mwi.dialogue.speakers import Speaker
from mwi.dialogue.trace import Turn
from mwi.dialogue.words import checked


def talk(
    agent: Speaker,
    message: str,
    *,
    task: str | None = None,
    state: ArrayLike | None = None,
    seed: int = 0,
    router: str = "embedding",
    base_url: str | None = None,
    model: str = "gpt-4o-mini",
    timeout: float = 30,
) -> Turn:
    """Say something to an agent, and get its next move back in words.

    This is the first turn of a `conversation`. The message picks a task and describes a state in
    it. The agent acts on that state, and the reply is worded from its move. The agent never sees
    the message.

    Args:
        agent: A reservoir's name, which stands for its best shipped agent on each task; a run's
            folder; or a loaded agent, with any edits that are in force on it.
        message: Up to 2,000 characters.
        task: The task's gymnasium id, in place of the one that the message suggests.
        state: The observation to act on, in place of the one that the message describes.
        seed: Of what the message leaves open in the state, and of the wording.
        router: How a message is read: by its meaning, with an `"embedding"` model that is
            downloaded once, or by its `"words"` alone.
        base_url: The address of an OpenAI-compatible server. Its language model then picks the
            task, designs the state and adds a paraphrase. It needs the extra `llm`. OpenAI's key
            is read from `OPENAI_API_KEY`, and any other server's from `MWI_API_KEY`.
        model: The name of that language model.
        timeout: The seconds to wait for each of the server's answers.

    Returns:
        A `Turn`, with the `reply` and every step that led to it.

    Examples:
        >>> turn = mwi.talk("weimann2004", "the pole stands dead upright", router="words")
        >>> turn.task, turn.understood
        ('CartPole-v1', {'pole angle': 'upright'})

    Guide: [talk](talk.md).
    """
    chat = conversation(
        agent, task=task, seed=seed, router=router, base_url=base_url, model=model, timeout=timeout
    )
    if state is None:
        return chat.say(message)
    if len(chat._loaders) > 1:
        raise ValueError("a state belongs to one task; name it with task=")
    return chat._move(checked(message), state)
