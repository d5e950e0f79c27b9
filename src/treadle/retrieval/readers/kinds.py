"""What a file's name says about it: its reader, and whether it is code, clutter or a secret."""

import re
from pathlib import PurePath

_PROSE = "- .txt .text .log .md .markdown .mdx .rst .adoc .org .tex .srt .vtt .ics"
_CODE = """
    .py .pyi .js .mjs .cjs .jsx .ts .tsx .vue .svelte .java .kt .kts .scala .groovy .gradle .c .h
    .cc .cpp .cxx .hh .hpp .m .mm .cs .fs .vb .go .rs .swift .dart .zig .rb .php .pl .pm .lua .r
    .jl .hs .ml .ex .exs .erl .clj .lisp .el .f90 .sh .bash .zsh .fish .ps1 .bat .cmd .sql .css
    .scss .less .proto .graphql .tf .hcl .nix .cmake .mk .diff .patch .toml .yaml .yml .ini .cfg
    .conf .properties .xml .jsonc .json5
"""
_CODE_NAMES = {"makefile", "dockerfile", "containerfile", "gemfile", "rakefile", "jenkinsfile"}
CODE, PROSE, HTML = "text:read_code", "text:read_text", "html:read_html"
CSV, WORKBOOK = "sheets.separated:read_csv", "sheets.workbooks:read_workbook"
MAIL, MAILBOX = "mail.mime:read_eml", "mail.mime:read_mbox"
_TEXT = {
    PROSE: _PROSE,
    CODE: _CODE,
    CSV: ".csv .tsv",
    "records:read_json": ".json .jsonl .ndjson",
    "notebooks:read_notebook": ".ipynb",
}
OFFICE = {
    "office.word:read_docx": ".docx .docm .dotx .dotm",
    "office.old_word:read_doc": ".doc .dot",
    "office.rtf:read_rtf": ".rtf",
    "office.opendocument:read_odt": ".odt .ott",
    "office.slides:read_pptx": ".pptx .pptm .ppsx .potx",
    "office.old_slides:read_ppt": ".ppt .pps",
    "office.opendocument:read_odp": ".odp .otp",
    WORKBOOK: ".xlsx .xlsm .xltx .xlsb .xls .ods .ots",
}
OFTEN_TEXT = {"office.old_word:read_doc": PROSE, "office.rtf:read_rtf": PROSE, WORKBOOK: CSV}
"""The readers for the plain text that programs save under these kinds' names."""
COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # how both encrypted and pre-2007 Office files begin
BINARY = {
    **OFFICE,
    "pdf.reader:read_pdf": ".pdf",
    "ocr.pictures:read_picture": ".png .jpg .jpeg .tif .tiff .webp .bmp .gif",
    "ebooks:read_epub": ".epub",
    "mail.outlook:read_msg": ".msg",
    MAIL: ".eml .mht .mhtml",
    MAILBOX: ".mbox",
}
"""The readers that take bytes. The others take text."""
_READERS = {
    suffix.strip("-"): reader
    for reader, suffixes in (_TEXT | BINARY | {HTML: ".html .htm .xhtml"}).items()
    for suffix in suffixes.split()
}
CLUTTER = re.compile(
    r"~\$.*|\.~lock\..*|\._.*|\.git|\.DS_Store|Thumbs\.db|desktop\.ini"
    r"|__MACOSX|__pycache__|node_modules|site-packages"
)
SECRET_NAME = re.compile(
    r"""\.env(rc|\..*)? | .*\.(env|pem|key|p12|pfx|ppk|tfvars|tfstate)(\.json)?
    | id_(rsa|dsa|ecdsa|ed25519)\w* | [._](netrc|npmrc|pypirc|pgpass|htpasswd|git-credentials)
    | (.*[._-])?(secrets?|credentials|kubeconfig)(\.(json|ya?ml|toml|ini|cfg|conf|properties))?
    | (client_secret.*|service[_-]?account.*|tokens?)\.json""",
    re.IGNORECASE | re.VERBOSE,
)
SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".docker"}
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,9}-----[^.]{0,200}?[\w+/]{40}"
)


def builtin_reader(name: str) -> str | None:
    """The reader for a file of this name, as `MODULE:FUNCTION` in this package."""
    path = PurePath(name.lower())
    return CODE if path.name in _CODE_NAMES else _READERS.get(path.suffix)
