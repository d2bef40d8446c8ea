"""Certificates in a real deployment, and strangers at the door."""

import shutil
import socket
import ssl
import stat
import subprocess

import pytest
from federation import WAIT, adding
from harness import free_port
from raw import RawSite, client_context

import fedcore
from fedcore.identity import authority
from fedcore.identity.names import Address, site_id


def certs(fed, *words, status=0):
    return fed.command("certs", *words).ends(status)


def check(fed, *options, status=0):
    process = fed.command("join", "--check", "--server", fed.address, *options).ends(status)
    return process.output + process.log


def test_ids_have_one_spelling_and_cannot_be_paths():
    assert [site_id(name) for name in ("01", 1, " 007 ", "0", "St Mary's", "Zürich")] == (
        ["1", "1", "7", "0", "St Mary's", "Zürich"]
    )
    for name in ("", "../x", "a/b", "-1", "a\nb", "\x1b[2J", "x" * 65, "a\\b"):
        with pytest.raises(fedcore.FedcoreError, match="cannot be a site's id"):
            site_id(name)


def test_addresses():
    assert Address.parse("fl.example.org") == ("fl.example.org", 8443)
    assert str(Address.parse("[::1]:9")) == "[::1]:9"
    for text in ("https://host:1", "host:99999", "host:", "a..b"):
        with pytest.raises(fedcore.FedcoreError, match="HOST:PORT"):
            Address.parse(text)


def test_keys_are_private_and_ignored_by_git(fed):
    certs(fed, "init")
    certs(fed, "issue", "--id=01")
    certs(fed, "request", "--id=2")
    keys = [path for path in fed.certs.iterdir() if b"PRIVATE KEY" in path.read_bytes()]
    assert sorted(path.name for path in keys) == ["ca.key", "server.pem", "site-1.pem", "site-2.key"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    subprocess.run(["git", "init", "--quiet"], cwd=fed.folder, check=True)
    untracked = subprocess.check_output(["git", "status", "--porcelain", "-uall", "certs"], cwd=fed.folder)
    assert untracked == b""


def test_first_use_from_many_processes_at_once_makes_one_authority(fed):
    fed.port = free_port()
    sites = [fed.join(site) for site in range(1, 5)]
    for process in (fed.serve("--clients=4", "--rounds=1"), *sites):
        process.ends()
    assert fed.summary["updates"] == 4


def test_one_file_is_all_that_a_site_needs(fed):
    fed.serve("--clients=1", "--rounds=1")
    certs(fed, "init", "--host=localhost", "--port", fed.port)
    certs(fed, "issue", "--id=north")
    sent = fed.folder / "attachment.pem"
    sent.write_bytes((fed.certs / "site-north.pem").read_bytes().replace(b"\n", b"\r\n"))
    fed.command("join", "--certs", sent).ends()
    fed.server.ends()
    assert list(fed.summary["per_client"]) == ["north"]
    assert stat.S_IMODE(sent.stat().st_mode) == 0o600


def test_request_and_sign_keep_the_key_at_the_site(fed):
    fed.serve()
    certs(fed, "request", "--id=north", "--certs=site")
    shutil.copy(fed.folder / "site/site-north.csr", fed.folder / "site-south.csr")
    assert "asks to be site north" in certs(fed, "sign", "site-south.csr", status=2).log
    certs(fed, "sign", "site/site-north.csr")
    assert "not yet the signed site-north.crt" in check(fed, "--certs=site", "--id=north", status=2)
    assert [path.name for path in fed.certs.glob("site-*")] == ["site-north.crt"]
    assert b"PRIVATE" not in (fed.certs / "site-north.crt").read_bytes()
    shutil.copy(fed.certs / "site-north.crt", fed.folder / "site")
    assert "as site north" in check(fed, "--certs=site")
    assert not (fed.folder / "site/ca.key").exists()


def test_check_neither_takes_a_place_nor_disturbs_the_site(fed):
    server = fed.serve_external(2, 1)
    site = fed.site(1, adding(1))
    server.says("Site 1 joined")
    assert "TLSv1.3" in check(fed, "--id=1")
    assert "OK" in check(fed, "--id=2")
    assert [event["site"] for event in fed.events("joined")] == ["1"]
    assert fed.site(2, adding(1)).result(WAIT).w.tolist() == site.result(WAIT).w.tolist()
    server.ends()
    assert "nothing listens there" in check(fed, "--id=1", status=1)


def test_a_name_mismatch_names_both_and_is_mended_without_a_restart(fed):
    fed.serve()
    message = check(fed, "--id=1", "--server-name=fl.example.org", status=1)
    assert "for 127.0.0.1, localhost, ::1, not for fl.example.org" in message
    certs(fed, "init", "--host=fl.example.org")
    assert "OK" in check(fed, "--id=1", "--server-name=fl.example.org")


def test_renewing_one_site_and_revoking_another_during_a_run(fed):
    job = (2, 100_000, "--patience=3")
    server = fed.serve_external(*job)
    authority.issue(fed.certs, ["1"], days=4 / 86_400)
    renewed, revoked = fed.site(1, adding(1, 0.02)), fed.site(2, adding(1, 0.02))
    fed.reaches_round(1)
    certs(fed, "issue", "--id=1")
    certs(fed, "revoke", "--id=2")
    with pytest.raises(fedcore.FedcoreError, match="its certificate was revoked"):
        revoked.result(WAIT)
    server.says("(?s)Lost site 1: its certificate expired.*Site 1 is back")
    server.kill()
    fed.serve_external(*job).says("Site 1 is back")
    assert "revoked" in check(fed, "--id=2", status=1)
    fed.reaches_round(len(fed.events("round")) + 2)
    assert not renewed.done()

    listing = " ".join(certs(fed, "list").output.split())
    for expected in ("authority", "server", "expired", "valid, 364 days left", "revoked"):
        assert expected in listing
    old = shutil.copy(fed.certs / "site-2.pem", fed.folder / "stolen.pem")
    certs(fed, "issue", "--id=2")
    assert "OK" in check(fed, "--id=2")
    assert "revoked" in check(fed, "--certs", old, status=1)


def test_revoking_a_misspelt_id_is_an_error(fed):
    authority.provide_local(fed.certs, ["north"])
    assert "Did you mean 'north'" in certs(fed, "revoke", "--id=nroth", status=2).log


def test_a_site_is_who_its_certificate_says(fed):
    server = fed.serve_external(2, 1)
    liar = fed.raw(2, hello=False)
    liar.send("hello", protocol=1, site="3")
    assert "calls itself site 3, but its certificate is that of site 2" in liar.receive()["reason"]
    assert "certificate of site 2, not of site 3" in check(
        fed, "--id=3", "--certs=certs/site-2.pem", status=2
    )
    server.says("Refused site 2's connection")
    assert not fed.events("joined")


def test_a_second_process_with_the_same_id_replaces_the_first(fed):
    server = fed.serve_external(2, 1)
    first = fed.site(1, adding(1))
    server.says("Site 1 joined")
    second = fed.site("01", adding(3))
    with pytest.raises(fedcore.FedcoreError, match="joined again, from another process"):
        first.result(WAIT)
    assert fed.site(2, adding(1)).result(WAIT).w.tolist() == second.result(WAIT).w.tolist() == [2, 2, 2]


def test_only_allowed_sites_get_in(fed):
    fed.serve("--allow=north", "--allow=south")
    assert "OK" in check(fed, "--id=north")
    assert "--allow" in check(fed, "--id=west", status=1)


@pytest.mark.parametrize(
    ("who", "complaint"),
    [
        ("nobody", "showed no certificate"),
        ("foreign", "not signed by the authority"),
        ("expired", "has expired"),
        ("server", "not meant for this role"),
        ("old", "does not offer TLS 1.3"),
    ],
)
def test_a_stranger_gets_nothing_and_the_operator_learns_why(fed, who, complaint):
    server = fed.serve()
    authority.provide_local(fed.folder / "other", ["1"])
    authority.issue(fed.certs, ["old"])
    authority.issue(fed.certs, ["expired"], days=-0.01)
    identities = {
        "nobody": None,
        "foreign": fed.folder / "other/site-1.pem",
        "server": fed.certs / "server.pem",
    }
    context = client_context(identities.get(who, fed.certs / f"site-{who}.pem"), fed.certs / "ca.crt")
    if who == "old":
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError, match="ALERT"):
        fed.closing(RawSite(fed.port, None, "1", context=context, hello=False)).receive()
    server.says(complaint)


def test_a_site_is_told_in_plain_words_what_is_wrong(fed):
    fed.serve()
    authority.provide_local(fed.folder / "other", ["1"])
    assert "server's certificate was not signed by the authority" in check(fed, "--certs=other", status=1)

    trusting = fed.folder / "trusting.pem"
    trusting.write_text((fed.folder / "other/site-1.pem").read_text() + (fed.certs / "ca.crt").read_text())
    assert "server does not trust this site's" in check(fed, "--certs", trusting, status=1)

    authority.issue(fed.certs, ["1"], days=-0.01)
    assert "expired on" in check(fed, "--id=1", status=2)
    (fed.certs / "site-1.pem").write_text("Dear colleague")
    assert "no readable certificate" in check(fed, "--id=1", status=2)

    with socket.create_server(("127.0.0.1", 0)) as web:
        fed.port = web.getsockname()[1]
        asking = fed.command("join", "--check", "--id=2", "--server", fed.address)
        with web.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert "does not speak TLS" in asking.ends(1).log


def test_a_site_cannot_pose_as_the_server(fed):
    authority.provide_local(fed.certs, ["localhost", "1"])
    shutil.copy(fed.certs / "site-localhost.pem", fed.certs / "server.pem")
    fed.serve()
    assert "not meant for this role" in check(fed, "--id=1", "--server-name=localhost", status=1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificates_from_openssl_with_an_intermediate_authority(fed):
    def make(stem, name, key, *extensions, issuer=None):
        words = ["openssl", "req", "-x509", "-nodes", "-newkey", key, "-subj", f"/O=Example/CN={name}"]
        words += ["-keyout", f"{stem}.key", "-out", f"{stem}.crt"]
        words += ["-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key"] if issuer else []
        for extension in extensions:
            words += ["-addext", extension]
        subprocess.run(words, cwd=fed.certs, check=True, capture_output=True)

    fed.certs.mkdir()
    signs, leaf = "keyUsage=critical,keyCertSign", "basicConstraints=CA:FALSE"
    make("ca", "Root", "rsa:2048", signs)
    make("middle", "Middle", "rsa:2048", signs, issuer="ca")
    make("lax", "Lax", "rsa:2048", issuer="ca")
    make("server", "server", "rsa:2048", leaf, "subjectAltName=IP:127.0.0.1", issuer="ca")
    for site, issuer in (("north", "middle"), ("south", "lax")):
        make(f"site-{site}", site, "ed25519", leaf, "extendedKeyUsage=clientAuth", issuer=issuer)
        with (fed.certs / f"site-{site}.crt").open("a") as chain:
            chain.write((fed.certs / f"{issuer}.crt").read_text())
    (fed.certs / "ca.key").unlink()

    server = fed.serve()
    assert "as site north" in check(fed, "--id=north")
    check(fed, "--id=south", status=1)
    server.says("fails strict checking .*key usage")
    assert "no certificate for site west" in check(fed, "--id=west", status=2)
    certs(fed, "revoke", "--id=north")
    assert "revoked" in check(fed, "--id=north", status=1)
    certs(fed, "revoke", "--id=north", "--keep=certs/site-north.crt")
    assert "OK" in check(fed, "--id=north")


def test_a_damaged_register_does_not_lift_a_revocation(fed):
    server = fed.serve()
    certs(fed, "issue", "--id=1")
    certs(fed, "revoke", "--id=1")
    assert "revoked" in check(fed, "--id=1", status=1)
    (fed.certs / "register.json").write_text("{")
    server.says("keeps what it had loaded")
    assert "revoked" in check(fed, "--id=1", status=1)
    assert "register.json is damaged" in fed.command("serve", "--port=0").ends(2).log
