"""Multiple-choice questions from a local file: JSON lines, a JSON list, or CSV with a header."""

import csv
import io
import json
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from bitfold.reports.errors import ReportError
from bitfold.reports.evaluate import texts

_SHEETS, _JSON = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_JSON, *_SHEETS)
LETTERS = string.ascii_uppercase

_FORM = 'Each needs a "question", its "choices" as a list or in fields A, B and so on, and the "answer" as a letter.'
_NOT_SPACE = re.compile(r"\S")
_FROM_0, _FROM_1, _TEXT = "letters or indexes from 0", "numbers from 1", "the right choices' own text"

# Where a question stands in its file, and its fields.
Records = Iterator[tuple[str, Any]]


@dataclass
class _Question:
    place: str
    text: str
    choices: list[str]
    answer: str
    is_number: bool  # whether the answer is a JSON number
    unread: list[str]  # its other fields


def read(path: Path, notes: list[str]) -> list[dict[str, Any]]:
    """Questions as {"question": str, "choices": [str], "answer": index}. `notes` is told of anything assumed."""
    text = texts.read(path, 1 << 40, notes).replace("\ufeff", "")  # Files that were joined have several.
    suffix = path.suffix.lower()
    is_json = suffix in _JSON or (suffix not in _SHEETS and text.lstrip().startswith(("{", "[")))
    try:
        found = [_question(*record) for record in (_json_records if is_json else _csv_records)(text)]
        way, answers = _answers(found)
    except (ValueError, RecursionError) as error:
        raise ReportError(f"Cannot read the questions in {path}: {error}. {_FORM}") from error
    if not found:
        raise ReportError(f"{path} holds no questions. {_FORM}")
    if way:
        notes.append(f"In {path}, the answers are taken as {way}.")
    if unread := dict.fromkeys(name for question in found for name in question.unread):
        notes.append(f"In {path}, the model is not shown {', '.join(map(repr, unread))}.")
    return [{"question": q.text, "choices": q.choices, "answer": a} for q, a in zip(found, answers, strict=True)]


def _json_records(text: str) -> Records:
    # Numbers keep their spelling, since the model is shown them.
    decoder = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None)
    end = count = 0
    while found := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, found.start())
        for record in value if isinstance(value, list) else [value]:
            count += 1
            yield f"question {count}", record


def _csv_records(text: str) -> Records:
    """The header is the first line with the columns `question` and `answer`. Titles may stand above it."""
    lines = io.StringIO(text).readlines()
    for start, line in enumerate(lines):
        for delimiter in ",;\t|":
            if {"question", "answer"} <= {_key(cell.strip().strip('"')) for cell in line.split(delimiter)}:
                return _rows(lines, start, delimiter)
    if text.strip():
        raise ValueError("it has no header, such as question,A,B,C,D,answer")
    return iter(())


def _rows(lines: list[str], start: int, delimiter: str) -> Records:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"line {start + 1}"
    try:
        for number, row in enumerate(reader):
            cells = [cell.strip() for cell in row]
            if not number:
                names = cells
                width = max(column for column, name in enumerate(names, 1) if name)  # a spreadsheet pads it
                if twice := next((name for name in names if name and names.count(name) > 1), None):
                    raise ValueError(f"the header has two columns named {twice!r}")
            elif any(cells[width:]):
                raise ValueError(f"{place} has more cells than the header")
            elif any(cells) and cells != names:  # Files that were joined repeat the header.
                yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            place = f"line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(f"{place} has a stray or unclosed quote ({error})") from error


def _key(name: str) -> str:
    return name.strip().lower()


def _question(place: str, record: object) -> _Question:
    if not isinstance(record, dict):
        raise ValueError(f"{place} is not an object")
    fields = {_key(name): value for name, value in record.items()}
    if len(fields) < len(record):
        raise ValueError(f"{place} has two fields whose names differ only in case")
    text, answer = fields.pop("question", None), fields.pop("answer", None)
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"{place} has no question as text, in its fields {', '.join(map(repr, list(record)[:6]))}")
    choices = _take_choices(place, fields)
    if answer in ("", None):
        raise ValueError(f"{place} has no answer")
    return _Question(place, text.strip(), choices, str(answer).strip(), isinstance(answer, int), list(fields))


def _take_choices(place: str, fields: dict[str, Any]) -> list[str]:
    choices = fields.pop("choices", [])
    if isinstance(choices, str):
        try:
            choices = json.loads(choices, parse_float=str)
        except ValueError as error:
            raise ValueError(f'{place} has choices that are not a JSON list, such as ["x", "y"]') from error
    if choices == []:
        choices = [fields.pop(letter) for letter in takewhile(fields.__contains__, LETTERS.lower())]
    while isinstance(choices, list) and choices and choices[-1] in ("", None):
        choices.pop()
    if not isinstance(choices, list) or not 2 <= len(choices) <= len(LETTERS):
        raise ValueError(f"{place} does not have 2 to {len(LETTERS)} choices")
    if any(choice in ("", None) or isinstance(choice, list | dict) for choice in choices):
        raise ValueError(f"{place} has a choice that is empty or is not text")
    return list(map(str, choices))


def _meant(question: _Question, way: str) -> int | None:
    """The one choice that the answer names, if it is read in this way."""
    if way == _TEXT:
        named = [index for index, choice in enumerate(question.choices) if choice.strip() == question.answer]
    else:
        label = question.answer.upper().removesuffix(".0")  # as pandas writes a column of numbers that has gaps
        first = 1 if way == _FROM_1 else 0
        named = [index for index in range(len(question.choices)) if label in (LETTERS[index], str(first + index))]
    return named[0] if len(named) == 1 else None


def _answers(questions: list[_Question]) -> tuple[str | None, list[Any]]:
    """A file gives all its answers in one way. Returns that way, if it is worth a note, and the answers' indexes."""
    readings = {way: [_meant(question, way) for question in questions] for way in (_FROM_0, _FROM_1, _TEXT)}
    possible = [way for way, answers in readings.items() if None not in answers]
    if not possible:
        wrong = questions[min(readings.values(), key=lambda answers: answers.count(None)).index(None)]
        count = len(wrong.choices)
        raise ValueError(f"{wrong.place} has the answer {wrong.answer!r}, which is none of its {count} choices")
    way = possible[0]
    rivals = [other for other in possible if readings[other] != readings[way]]
    digits_as_text = all(question.answer.isdecimal() and not question.is_number for question in questions)
    if _TEXT in rivals and (way != _FROM_0 or digits_as_text):
        raise ValueError(f"the answers could be {way}, or {_TEXT}, so give them as letters")
    if rivals:
        return f"{way}, though they could be {' or '.join(rivals)}", readings[way]
    return None if way == _FROM_0 else way, readings[way]
