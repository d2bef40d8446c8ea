"""TLS failures in plain words."""

import ssl

HOST_MISMATCH = (62, 64)  # X509_V_ERR_HOSTNAME_MISMATCH, X509_V_ERR_IP_ADDRESS_MISMATCH

_FOREIGN = "was not signed by the authority that this side trusts"
_CLOCKS = "check both machines' clocks"

# By OpenSSL's X509_V_ERR_ code.
_CERTIFICATE_FAULTS = {
    **dict.fromkeys((2, 7, 18, 19, 20, 21), _FOREIGN),
    9: f"is not valid yet; {_CLOCKS}",
    10: f"or its authority's has expired; renew it, or {_CLOCKS}",
    26: "is not meant for this role; a server's needs the purpose serverAuth, and a site's clientAuth",
}

_SITE_FILE = "Ask the server's operator for this site's file, and pass it with --certs"

# By OpenSSL's name for an alert from the server, or for what it saw instead of TLS.
_FROM_SERVER = {
    "UNKNOWN_CA": f"the server does not trust this site's certificate authority. {_SITE_FILE}",
    "DECRYPT_ERROR": f"the server's authority did not sign this site's certificate. {_SITE_FILE}",
    "CERTIFICATE_EXPIRED": f"the server finds this site's certificate expired. Renew it, or {_CLOCKS}",
    "UNSUPPORTED_CERTIFICATE": "this site's certificate lacks the purpose clientAuth. Have it issued again",
    "BAD_CERTIFICATE": f"the server finds this site's certificate malformed or not valid yet; {_CLOCKS}",
    "CERTIFICATE_UNKNOWN": "this site's certificate fails strict checking; the server's log says how",
    "PROTOCOL_VERSION": "what listens there does not offer TLS 1.3. Check the address, and any proxy between",
    "WRONG_VERSION_NUMBER": "what listens there does not speak TLS. Check the address and the port",
}

_FROM_STRANGER = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it showed no certificate",
    "UNSUPPORTED_PROTOCOL": "it does not offer TLS 1.3",
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
    "HTTP_REQUEST": "it sent plain HTTP, and this is not a web server",
    "UNKNOWN_CA": "it does not trust this server's authority, so its files are from another federation",
    "CERTIFICATE_EXPIRED": "it finds this server's certificate expired; renew it with `fedcore certs init`",
    "BAD_CERTIFICATE": "it refused this server's certificate, which may lack the name that it dialled",
}


def explain_to_site(error: ssl.SSLError) -> str | None:
    """None if the error says nothing about certificates or the address, so that trying again may help."""
    if isinstance(error, ssl.SSLCertVerificationError):
        fault = _certificate_fault(error)
        advice = f". {_SITE_FILE}; on one machine, run both from the same folder" if fault == _FOREIGN else ""
        return f"the server's certificate {fault}{advice}"
    return _look_up(error, _FROM_SERVER)


def explain_to_operator(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate {_certificate_fault(error)}"
    return _look_up(error, _FROM_STRANGER) or f"the TLS handshake failed ({describe(error)})"


def describe(error: Exception) -> str:
    """Any network error, briefly."""
    if isinstance(error, ssl.SSLError):
        return (error.reason or "the connection closed").lower().replace("_", " ")
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there yet"
    return getattr(error, "strerror", None) or str(error) or "it timed out"


def _certificate_fault(error: ssl.SSLCertVerificationError) -> str:
    strict = f"fails strict checking ({error.verify_message}); docs/deployment.md lists the extensions needed"
    return _CERTIFICATE_FAULTS.get(error.verify_code, strict)


def _look_up(error: ssl.SSLError, table: dict[str, str]) -> str | None:
    # The prefix of an alert's name differs between versions of OpenSSL.
    return table.get((error.reason or "").rpartition("ALERT_")[2])
