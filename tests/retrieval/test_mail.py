from email.message import EmailMessage
from pathlib import Path

from treadle import MockEmbedding, SimpleDirectoryReader, VectorStoreIndex

from .reading import load, pdf


def mail(subject, text="See the invoice.", **files):
    message = EmailMessage()
    message["Subject"], message["From"] = subject, "Zoë <zoe@example.com>"
    message["Date"] = "Fri, 01 Mar 2024 09:30:00 +0100"
    message.set_content(text)
    for name, content in files.items():
        kind = (
            {} if isinstance(content, EmailMessage) else {"maintype": "application", "subtype": "x"}
        )
        message.add_attachment(content, filename=name.replace("_", "."), **kind)
    return message


def test_a_mail_gives_its_headers_its_text_and_each_attachment(tmp_path):
    sent = mail(
        "Köln trip", bill_pdf=pdf(["Due: 90"]), old_eml=mail("Earlier", a_csv=b"Day,Sum\nMay,4")
    )
    body, bill, _, table = load(tmp_path / "a.eml", sent.as_bytes())
    assert body.text == (
        "Subject: Köln trip\nFrom: Zoë <zoe@example.com>\nDate: 2024-03-01 09:30:00+01:00\n"
        "Attachments: bill.pdf, old.eml\n\nSee the invoice."
    )
    assert (bill.text, bill.metadata["part"], bill.metadata["page"]) == (
        "Due: 90",
        "attachment bill.pdf",
        1,
    )
    assert table.metadata["part"] == "attachment old.eml, attachment a.csv"


def test_of_two_forms_of_the_text_only_the_fuller_is_read(tmp_path):
    sent = mail("Fares", "Coast 10")
    sent.add_alternative("<table><tr><th>Route<th>Fare<tr><td>Coast<td>10</table>", "html")
    (body,) = load(tmp_path / "a.eml", sent.as_bytes())
    assert body.text.endswith("\n\nRoute | Fare\nRoute: Coast; Fare: 10")


def test_what_a_mailbox_holds_that_cant_be_read_is_named_on_every_sync(tmp_path):
    second = mail("Two", torn_pdf=b"%PDF-1.4", prod_env=b"KEY=swordfish")
    line = b"From zoe@example.com Fri Mar  1 09:30:00 2024\n"
    (tmp_path / "a.mbox").write_bytes(
        line + mail("One", ">From here on.").as_bytes() + b"\n" + line + second.as_bytes()
    )
    index = VectorStoreIndex([], embed_model=MockEmbedding(8))
    first, again = index.sync(tmp_path), index.sync(tmp_path)
    assert (first.added, again.unchanged, first.skipped) == (1, 1, again.skipped)
    (skipped,) = first.skipped
    assert skipped.is_partial and "(message 2, attachment torn.pdf)" in skipped.reason
    text = " ".join(node.text for node in index.docstore.docs.values())
    assert "\nFrom here on." in text and "swordfish" not in text


def test_mail_that_is_nested_too_deep_keeps_its_outer_levels(tmp_path):
    sent = mail("Innermost")
    for _ in range(12):
        sent = mail("Fwd", old_eml=sent)
    (tmp_path / "a.eml").write_bytes(sent.as_bytes())
    reader = SimpleDirectoryReader(tmp_path)
    assert len(reader.load_data()) == 11
    assert "more than 10 levels" in reader.skipped[0].reason


def test_outlooks_mail_gives_its_people_and_what_is_attached():
    body, table, inner = load(Path(__file__).parent / "samples/forwarded.msg")
    assert body.text == (
        "Subject: Fwd: fares\nFrom: Zoë <zoe@example.com>\nCc: Bo\n"
        "Attachments: fares.csv, Fares\n\nSee below."
    )
    assert table.text.endswith("Route: Coast; Fare: 10")
    assert (inner.text, inner.metadata["part"]) == (
        "Subject: Fares\n\nThey go up.",
        "attachment Fares",
    )
