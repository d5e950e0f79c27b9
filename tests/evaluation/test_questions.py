import pytest

from treadle import InputError
from treadle.evaluation.questions import KnownQuestion, read_questions

CAFE = KnownQuestion("a", "Où, café?", answers=("1,200", "ten"), files=("a b.pdf",), pages=(3, 4))
JSONL = (
    '{"id": "a", "question": "Où, café?", "answers": ["1,200", "ten"], "files": "a b.pdf", '
    '"pages": [3, "4"], "evidence": null, "unanswerable": false, "note": 1}\n\n'
)
HEADER = "id,question,answers,files,pages\n"


@pytest.fixture
def read(tmp_path):
    def written(text, name="questions.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding, newline="")
        return read_questions(tmp_path / name)

    return written


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        JSONL,
        HEADER + 'a,"Où, café?","1,200|ten",a b.pdf,3-4\n',
        HEADER + 'a,"Où, café?","[""1,200"", ""ten""]",["a b.pdf"],"[3, 4]"\n',
        HEADER + "a,\"Où, café?\",\"['1,200', 'ten']\",['a b.pdf'],\"[3.0, 4.0]\"\n",
        'sep=;\r\nID;Question;Answer;File;Page\r\na;Où, café?;"1,200\r\nten";a b.pdf;3, 4\r\n',
        "My quiz\t\n\nid\t question\tanswer\tfiles\tpages\t\n\t\t\n"
        "a\tOù, café?\t1,200; ten\ta b.pdf\t3;4\t\t\n",
    ],
)
def test_a_question_reads_the_same_however_it_was_saved(read, text, encoding):
    assert read(text, encoding=encoding) == [CAFE]


def test_only_the_question_is_needed(read):
    assert read("question\nWho, if anyone?\n") == [KnownQuestion("line-2", "Who, if anyone?")]


def test_answers_that_are_not_text_are_kept_as_written(read):
    (question,) = read('{"question": "?", "answers": [0, 18.40, false]}')
    assert question.answers == ("0", "18.40", "no")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"question": "a"}\n\n{"question": "b"', "line 3: this is not JSON"),
        ('{"question": "a"}\n["b"]', "line 2: this is not an object"),
        ('{"question": "a", "answers": [["b"]]}', "line 1: `answers` holds"),
        ('{"question": "a", "x": ' + "[" * 100_000, "line 1: this is not JSON"),
        ("query,answer\na,b", "no `question` column"),
        ("", "is empty"),
        ("question,answer\n", "holds no questions"),
        ("question,answer,answers\na,b,c", "two columns"),
        ('question,answer\n"a\nb",c\nd,1,200', "line 4: this row has more cells"),
        ('question,answer\na,b\n"c,d\ne,f', "line 3: this row can't be read"),
        ("question,pages\na,0", "line 2: `pages` holds '0'"),
        ("question,pages\na,5-3", "line 2: `pages` holds '5-3'"),
        ("question,unanswerable\na,maybe", "line 2: `unanswerable` is 'maybe'"),
        ("question,unanswerable,answer\na,YES,b", "line 2: an `unanswerable` question has"),
        ("id,question\n1,a\n1,b", "line 3: line 2 has the id '1'"),
        ("question\n" + "x" * 50_000, "line 2: The question has 50"),
        ("question\n" + "a\n" * 10_001, "line 10002: the limit is 10,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_misspelled_field_is_pointed_out(read, caplog):
    read("question,anwsers\na,b")
    assert "Did you mean 'answers'?" in caplog.text
