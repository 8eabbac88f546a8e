from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families


def samples(text):
    """Values by short name and label values, which are in the order of their labels' names."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = (value for _, value in sorted(sample.labels.items()))
            key = " ".join([sample.name.removeprefix("durable_actors_"), *labels])
            assert key not in found
            found[key] = sample.value
    return found


def get(url, path):
    connection = HTTPConnection(url.removeprefix("http://"), timeout=20)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()
