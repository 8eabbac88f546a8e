"""The broker's exceptions."""


class BrokerError(Exception):
    pass


class Malformed(BrokerError):
    """A peer sent something that the protocol does not allow."""


class Rejected(BrokerError):
    """The broker will not talk to this peer, or take this message. Trying again cannot help."""


class NoAnswer(BrokerError):
    """The broker could not be reached in time. A request may or may not have been carried out."""


class KeyProblem(BrokerError):
    """A key, key file or keyring cannot be used as asked."""


class KeyringUnavailable(KeyProblem):
    """The process lacks the descriptors or the memory to read the keyring just now."""
