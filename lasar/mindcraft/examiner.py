"""Writes queries along any walk, about nothing but what the agent has seen or been told."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from lasar.mindcraft.queries import TEMPLATES, Query, QueryType
from lasar.mindcraft.tasks import Task
from lasar.worlds import Pose, Simulator, View

# Shares of the image. What is seen can be asked about; what is only glimpsed can still make a question ambiguous.
OBJECT_SEEN, ROOM_SEEN, GLIMPSED = 0.008, 0.02, 0.002
# Margins that keep true answers clear of ties.
STEPS_APART, ANGLE_APART, METRES_APART, METRES_FROM_DOOR = 3, math.radians(15), 1.0, 0.3
OPTIONS = 4
STOREY = -0.5, 2.8  # metres above the feet, within which an object is on the agent's own floor


class _Fact(NamedTuple):
    template: str
    arguments: tuple[str, ...]
    answer: str
    rivals: Sequence[str]  # what else the answer might be, judging by the text
    subject: tuple[object, ...]  # what it is about, for CMC


class Examiner:
    """Watches one walk through the simulator interface."""

    def __init__(self, simulator: Simulator, task: Task, random: Random) -> None:
        self.simulator, self.scene, self.task, self.random = simulator, simulator.scene, task, random
        self.step = -1
        self._first_seen: dict[int, int] = {}
        self._first_glimpsed: dict[int, int] = {}
        self._rooms_seen: set[int] = set()
        self._rooms_walked: list[int] = []
        self._asked: set[tuple[object, ...]] = set()
        self._asked_by_type: Counter[QueryType] = Counter()
        # A kind that the scene has n of is a landmark n times as often, and would be the safe guess: ask of one in n.
        # That is so of generated instructions, which name colours. People choose a scan's landmarks otherwise.
        kinds = Counter(thing.category for thing in self.scene.objects if thing.colour)
        self._fair_landmarks = {
            i for i in task.landmarks if random.random() * kinds[self.scene.objects[i].category] < 1
        }

    def observe(self, pose: Pose, view: View) -> None:
        """Takes in the next frame."""
        self.step += 1
        self._pose, self._here = pose, self.simulator.region_at(pose.position)
        self._objects_in_view, self._rooms_in_view = _shares(view.objects), _shares(view.regions)
        for index, share in self._objects_in_view.items():
            self._first_glimpsed.setdefault(index, self.step)
            if share >= OBJECT_SEEN:
                self._first_seen.setdefault(index, self.step)
        self._rooms_seen.update(room for room, share in self._rooms_in_view.items() if share >= ROOM_SEEN)
        if self._here >= 0 and self._rooms_walked[-1:] != [self._here]:
            self._rooms_walked.append(self._here)

    def ask(self) -> Query | None:
        """A new query at this step, of the type asked least so far; None if nothing new can be asked."""
        finders = {
            QueryType.ATTRIBUTE_RECALL: self._attributes,
            QueryType.TEMPORAL_RECALL: self._orders,
            QueryType.SELF_LOCALISATION: self._whereabouts,
            QueryType.LOCAL_RELATION: self._relations,
            QueryType.ADJACENCY: self._adjacencies,
            QueryType.FUTURE_LANDMARK: self._landmarks,
        }
        for kind in sorted(finders, key=lambda kind: self._asked_by_type[kind] + self.random.random()):
            if facts := [fact for fact in finders[kind]() if self._is_worth_asking(fact)]:
                self._asked_by_type[kind] += 1
                template = self.random.choice(sorted({fact.template for fact in facts}))
                return self._word(self.random.choice([fact for fact in facts if fact.template == template]))
        return None

    def _is_worth_asking(self, fact: _Fact) -> bool:
        """In a scan, a room may have no name, and all rooms may have the same."""
        has_choice = bool(fact.answer) and any(rival != fact.answer for rival in fact.rivals)
        return has_choice and all(fact.arguments) and self._occasion(fact) not in self._asked

    def _occasion(self, fact: _Fact) -> tuple[object, ...]:
        """A fact may come up again once the agent has moved on a few steps."""
        return fact.template, frozenset(fact.subject), self.step // STEPS_APART

    def _word(self, fact: _Fact) -> Query:
        self._asked.add(self._occasion(fact))
        random, template = self.random, TEMPLATES[fact.template]
        rivals = sorted(set(fact.rivals) - {fact.answer})
        options = [fact.answer, *random.sample(rivals, min(OPTIONS - 1, len(rivals)))]
        random.shuffle(options)
        return Query(
            step=self.step,
            template=fact.template,
            arguments=fact.arguments,
            question=random.choice(template.phrasings).format(*fact.arguments),
            answer=fact.answer,
            options=tuple(options),
            region=f"{self.scene.id}/{self._here}",
            fact="/".join(map(str, (self.scene.id, template.type, *fact.subject, fact.answer))),
        )

    def _attributes(self) -> Iterator[_Fact]:
        colours = [thing.colour for thing in self.scene.objects if thing.colour]
        for index in self._nameable(self._first_seen, among=self._first_glimpsed):
            thing = self.scene.objects[index]
            if index in self._objects_in_view:
                continue
            if thing.colour:
                yield _Fact("colour", (thing.category,), thing.colour, colours, (index,))
            elif thing.region in self._rooms_seen and thing.region in self._rooms_walked:
                yield _Fact("place", (thing.category,), self._room(thing.region), self._other_rooms(), (index,))

    def _orders(self) -> Iterator[_Fact]:
        for first, second in itertools.permutations(self._nameable(self._first_seen, among=self._first_glimpsed), 2):
            if self._first_seen[first] + STEPS_APART <= self._first_glimpsed[second]:
                names = self._categories(first, second)
                yield _Fact("first", self._either_way(names), names[0], names, (first, second))

    def _whereabouts(self) -> Iterator[_Fact]:
        if self._knows_its_room():
            yield _Fact("room", (), self._room(self._here), self._other_rooms(), (self.task.id, self.step // 3))

    def _relations(self) -> Iterator[_Fact]:
        clear = [index for index, share in self._objects_in_view.items() if share >= OBJECT_SEEN]
        feet = self._pose.position[1]
        clear = [index for index in clear if STOREY[0] < self.scene.objects[index].centre[1] - feet < STOREY[1]]
        for pair in itertools.permutations(self._nameable(clear, among=self._objects_in_view), 2):
            names, centres = self._categories(*pair), [self.scene.objects[index].centre for index in pair]
            leftward = self._pose.bearing(centres[0]) - self._pose.bearing(centres[1])
            if abs(leftward) >= ANGLE_APART:
                yield _Fact("side", names, "left" if leftward > 0 else "right", ("left", "right"), pair)
            first, second = (math.dist(self._pose.position[::2], centre[::2]) for centre in centres)
            # Small things are only seen from close by, so their names would tell: both must show at either distance.
            near, far = sorted((first, second))
            share = self._objects_in_view[pair[first > second]]
            if far - near >= METRES_APART and share * (near / far) ** 2 >= OBJECT_SEEN:
                yield _Fact("nearer", names, names[first > second], names, pair)

    def _adjacencies(self) -> Iterator[_Fact]:
        regions, walked = self.scene.regions, self._rooms_walked
        if self._knows_its_room():
            beyond = [room for room in self._rooms_in_view if room in regions[self._here].neighbours]
            if len(beyond) == 1 and self._rooms_in_view[beyond[0]] >= ROOM_SEEN:
                here, there = self._room(self._here), self._room(beyond[0])
                if here != there:
                    yield _Fact("beyond", (here,), there, self._other_rooms(here), (self._here,))
        names_seen = Counter(map(self._room, self._rooms_seen))
        for before, middle, after in zip(walked, walked[1:], walked[2:], strict=False):
            ends = self._room(before), self._room(after)
            is_only_link = regions[before].neighbours & regions[after].neighbours == {middle}
            are_nameable = before != after and names_seen[ends[0]] == names_seen[ends[1]] == 1
            if are_nameable and is_only_link and {before, middle, after} <= self._rooms_seen:
                subject = tuple(sorted((before, after)))
                yield _Fact("between", self._either_way(ends), self._room(middle), self._other_rooms(*ends), subject)

    def _landmarks(self) -> Iterator[_Fact]:
        objects = self.scene.objects
        for room, following in itertools.pairwise(self.task.rooms):
            named = [index for index in self.task.landmarks if objects[index].region == following]
            if room == self._here and len(named) == 1 and named[0] in self._fair_landmarks and self._knows_its_room():
                kinds = [thing.category for thing in objects]
                yield _Fact("landmark", (), kinds[named[0]], kinds, (following,))

    def _knows_its_room(self) -> bool:
        """Whether the agent has seen the room that it is in, and is not standing in a doorway."""
        x, y, z = self._pose.position
        reach = METRES_FROM_DOOR
        around = (x - reach, y, z), (x + reach, y, z), (x, y, z - reach), (x, y, z + reach)
        if self._here not in self._rooms_seen:
            return False
        return self.scene.regions[self._here].neighbours.isdisjoint(map(self.simulator.region_at, around))

    def _nameable(self, indices: Iterable[int], *, among: Iterable[int]) -> list[int]:
        """The objects that their category alone picks out."""
        counts = Counter(self._categories(*among))
        return [index for index in indices if counts[self.scene.objects[index].category] == 1]

    def _categories(self, *indices: int) -> tuple[str, ...]:
        return tuple(self.scene.objects[index].category for index in indices)

    def _either_way(self, pair: tuple[str, ...]) -> tuple[str, ...]:
        return pair if self.random.random() < 0.5 else pair[::-1]

    def _room(self, region: int) -> str:
        return self.scene.regions[region].name

    def _other_rooms(self, *named: str) -> list[str]:
        return [region.name for region in self.scene.regions if region.name not in ("", *named)]


def _shares(ids: np.ndarray) -> dict[int, float]:
    """The share of the image that each id covers, for those that are at least glimpsed."""
    counts = np.bincount(ids.ravel() + 1).tolist()
    return {index: count / ids.size for index, count in enumerate(counts[1:]) if count >= GLIMPSED * ids.size}
