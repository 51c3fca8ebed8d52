"""Texts and questions, as people save them."""

import bz2
import gzip
import lzma
import zipfile

import pytest

import bitfold
from bitfold.reports.evaluate import questions, texts

TEXT = "Café au lait, and the same weights, bit for bit.\n" * 4


def test_text_reads_the_same_however_it_was_saved(tmp_path):
    path = tmp_path / "text"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
        notes = []
        assert texts.read(path, 1000, notes) == TEXT
        assert bool(notes) == (encoding == "cp1252")
    with zipfile.ZipFile(tmp_path / "text.zip", "w") as archive:
        archive.writestr("text", TEXT)
    assert texts.read(tmp_path / "text.zip", 8, []) == "Café au"
    path.write_text("Tea café", "utf-8")
    assert texts.read(path, 8, []) == "Tea "  # not in the middle of a character
    path.write_bytes(bytes(range(256)))
    with pytest.raises(bitfold.BitfoldError, match="binary"):
        texts.read(path, 1000, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.jsonl", '\ufeff{"question": "One, two?", "choices": [1, 2], "answer": 1}\r\n\r\n'),
        ("q.json", '[\n{"Question": "One, two?",\n"choices": ["1", "2"], "answer": "b"}]'),
        ("q.csv", '"question","A","B","answer"\n"One, two?",1,2,B\n'),
        ("q.csv", "My quiz\n\nanswer;question;B;A;C;subject\nB;One, two?;2;1;;sums\n;;;\n"),
    ],
)
def test_question_files(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert questions.read(tmp_path / name, []) == [{"question": "One, two?", "choices": ["1", "2"], "answer": 1}]


def test_a_bad_question_is_named(tmp_path):
    (tmp_path / "q.csv").write_text("question,A,B,answer\nWhy?,a,b,A\nHow?,a,b,C\n")
    with pytest.raises(bitfold.BitfoldError, match="line 3 has the answer 'C'"):
        questions.read(tmp_path / "q.csv", [])


def test_archives(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "Archive.ZIP", "w") as archive:
        for name in ("__MACOSX/a/._q.csv", "a/", "a/.DS_Store", "a/Thumbs.db", "a/q.csv"):
            archive.writestr(name, "question,A,B,answer\nWhy?,a,b,B" if name == "a/q.csv" else "")
    assert questions.read(path, []) == [{"question": "Why?", "choices": ["a", "b"], "answer": 1}]
    for suffix, library in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        (path := tmp_path / f"text.{suffix}").write_bytes(data := library.compress(TEXT.encode()))
        assert texts.read(path, 1000, []) == TEXT
        path.write_bytes(data[:30])
        with pytest.raises(bitfold.BitfoldError, match="Cannot read"):
            texts.read(path, 1000, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [("version https://git-lfs.github.com/spec/v1", "LFS"), ("%PDF-1.4", "PDF"), (r"{\rtf1", "rich")],
)
def test_what_only_looks_like_text(tmp_path, content, cause):
    (tmp_path / "text.txt").write_text(content)
    with pytest.raises(bitfold.BitfoldError, match=cause):
        texts.read(tmp_path / "text.txt", 1000, [])


def read(tmp_path, content):
    (path := tmp_path / "questions.txt").write_text(content, encoding="utf-8")
    return questions.read(path, notes := []), " ".join(notes)


@pytest.mark.parametrize(
    ("content", "noted"),
    [
        ("Quiz\n\nquestion,A,B,C,D,answer,\nWhy?,x,y,z,,c,", None),
        ("n,question,A,B,C,answer\n7,Why?,x,y,z,C", "'n'"),
        (",Question,C,A,B, Answer\n0,Why?,z,x,y,C", None),
        ("question\tA\tB\tC\tanswer\nWhy?\tx\ty\tz\t3", "from 1"),
        ("question,A,B,C,answer\nWhy?,x,y,z,z\n\ufeffquestion,A,B,C,answer", "own text"),
        ("question,A,B,C,answer\nWhy?,x,y,z,2", "could be numbers from 1"),
        ('question,choices,answer\nWhy?,"[""x"", ""y"", ""z""]",C', None),
        ('{"question": "Why?", "A": "x", "B": "y", "C": "z", "D": null, "answer": "C", "passage": "So."}', "'passage'"),
    ],
)
def test_questions_are_read_as_meant(tmp_path, content, noted):
    found, notes = read(tmp_path, content)
    assert found == [{"question": "Why?", "choices": ["x", "y", "z"], "answer": 2}]
    assert noted in notes if noted else not notes


def test_a_cell_of_json_is_read_as_json(tmp_path):
    (found,), _ = read(tmp_path, r'question,choices,answer{}Why?,"[1.50, ""a\/b"", ""\ud83d\ude00""]",B'.format("\n"))
    assert found["choices"] == ["1.50", "a/b", "\U0001f600"]


def test_ten_choices_keep_their_order(tmp_path):
    header = ",".join("ABCDEFGHIJ")
    (found,), _ = read(tmp_path, f"question,{header},answer\nWhy?,{','.join('qrstuvwxyz')},B")
    assert found["choices"] == list("qrstuvwxyz")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "holds no questions"),
        ("Why?,x,y,z,C", "no header"),
        ("input,A,B,C,target\nWhy?,x,y,z,C", "no header"),
        ("question,A,B,answer,\nIf so, why?,x,y,A", "line 2 has more cells"),
        ('question,A,B,answer\n"How?,x,y,A\nWho?,x,y,B\n', "line 2 has a stray or unclosed quote"),
        ("question,choices,answer\nWhy?,['x' 'y' 'z'],2", "not a JSON list"),
        ('{"question": ["Why?"], "choices": [["x", "y", "z"]], "answer": ["C"]}', "no question as text"),
        ('{"question": "Why?", "choices": {"text": ["x", "y"], "label": [1, 2]}, "answer": "2"}', "2 to 26 choices"),
        ("question,A,B,A,answer\nWhy?,x,y,z,A", "two columns named 'A'"),
        ("question,A,B,C,answer\nWhy?,x,,z,A", "line 2 has a choice that is empty"),
        ("question,A,B,C,answer\nWhy?,x,y,A", "line 2 has no answer"),
        ("question,option1,option2,option3,answer\nWhy?,x,y,z,2", "2 to 26 choices"),
        ("question,A,B,C,answer\n1 + 1?,1,2,3,2", "own text, so give them as letters"),
        ("algebra,Pick the even one.,3,4,5,B", "no header"),
        ('{"test": [{}], "dev": [{}]}', "no question as text, in its fields 'test', 'dev'"),
        ("question,A,B,answer\nWhy?,2,1,2", "give them as letters"),
        ('{"question": "Why?", "choices": [{"text": "x"}, {"text": "y"}], "answer": 0}', "not text"),
    ],
)
def test_unclear_questions_are_refused(tmp_path, content, cause):
    with pytest.raises(bitfold.BitfoldError, match=cause):
        read(tmp_path, content)
