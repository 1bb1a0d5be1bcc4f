"""MindCraft: navigation tasks with instructions, and cognitive queries asked along the way."""

from lasar.mindcraft.episodes import Episode, Walk, generate_episode, generate_episodes
from lasar.mindcraft.queries import Query, QueryType
from lasar.mindcraft.suites import Houses, Suite
from lasar.mindcraft.tasks import Task, generate_task
from lasar.mindcraft.vocabulary import vocabulary_texts

__all__ = [
    "Episode",
    "Houses",
    "Query",
    "QueryType",
    "Suite",
    "Task",
    "Walk",
    "generate_episode",
    "generate_episodes",
    "generate_task",
    "vocabulary_texts",
]
