"""A secret is masked wherever its text is cut, and nothing else is."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nestguard.supervisor import Mask


def mask_for(url):
    mask = Mask()
    mask.add_variables({"LINK": url})
    return mask


def test_a_password_that_is_an_ordinary_word_leaves_other_text_alone():
    url = "postgres://postgres:postgres@db:5432/x"
    masked = mask_for(url).text(f"postgres is down: {url}")
    assert masked == "postgres is down: postgres://postgres:[secret]@db:5432/x"


def test_keywords_are_no_key():
    (mask := Mask()).add_variables({"SEO_KEYWORDS": "garden chairs", "SEO_KEY": "made-up-value"})
    assert mask.text("garden chairs, made-up-value") == "garden chairs, [secret]"


def test_a_port_is_no_password():
    url = "https://host:8080/people/ann@example.com"
    assert mask_for(url).text(url) == url


def test_a_masked_event_keeps_its_structure():
    line = json.dumps({"type": "text", "text": "a\ntext"}).encode()
    masked = json.loads(mask_for("db://u:text@h").line(line))
    assert masked == {"type": "text", "text": "a\n[secret]"}


@given(st.integers(0, 40))
def test_no_cut_splits_a_secret(at):
    mask, data = mask_for("db://u:QQQQQQQQQQQQ@h"), b"some words QQQQQQQQQQQQ and more"
    cut = mask.cut_before(data, at)
    assert "Q" not in mask.text(data[:cut].decode()) + mask.text(data[cut:].decode())


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("DB_PASSWORD", "hunter22", "[secret]"),
        ("SMTP_PASS", "hunter22", "[secret]"),
        ("MYSQL_PWD", "hunter22", "[secret]"),
        ("DSN", "host=db password=hunter22", "host=db password=[secret]"),
        ("CONNECTION", "Server=db;Pwd=hunter22;", "Server=db;Pwd=[secret];"),
        ("POSTGRES_PASSWORD", "postgres", "postgres"),
        ("PWD", "/home/me", "/home/me"),
        ("CACHE_BYPASS", "always", "always"),
        ("ASK_PASS", "false", "false"),
        ("PASSWORD_HASHER", "bcrypt", "bcrypt"),
    ],
)
def test_a_short_password_is_masked_and_other_values_are_not(name, value, shown):
    (mask := Mask()).add_variables({name: value})
    assert mask.text(f"got {value} here") == f"got {shown} here"
