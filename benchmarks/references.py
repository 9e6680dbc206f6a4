"""Baselines for the service: minimal consume-and-produce loops."""

import sys

import faiss
import kafka
import msgspec
import numpy as np


class BaselineModel:
    """Label-conditional p-values, with a FAISS scan for each object and each label."""

    def __init__(self, capacity, features, labels):
        self.objects = np.empty((capacity, features), np.float32)
        self.labels = np.empty(capacity, np.int64)
        self.same, self.other = np.empty((2, capacity), np.float32)
        self.sizes, self.count = np.zeros(labels, np.int64), 0

    def compute_distances(self, vector):
        distances = np.empty(self.count, np.float32)
        pointers = map(faiss.swig_ptr, (distances, vector, self.objects))
        faiss.fvec_L2sqr_ny(*pointers, len(vector), self.count)
        return distances

    def compute_p_values(self, vector):
        distances, labels = self.compute_distances(vector), self.labels[: self.count]
        nearest = np.full(len(self.sizes), np.inf, np.float32)
        np.minimum.at(nearest, labels, distances)
        first, second = np.sort(nearest)[:2]
        with np.errstate(all="ignore"):
            query_scores = nearest / np.where(nearest == first, second, first)
            scores = np.minimum(self.same[: self.count], distances) / self.other[: self.count]
        extreme_labels = labels[~(scores < query_scores[labels])]
        return (np.bincount(extreme_labels, minlength=len(query_scores)) + 1) / (self.sizes + 1)

    def learn(self, vector, label):
        distances, count = self.compute_distances(vector), self.count
        same = self.labels[:count] == label
        for nearest, mask in ((self.same, same), (self.other, ~same)):
            candidates = np.where(mask, distances, np.inf)
            np.minimum(nearest[:count], candidates, out=nearest[:count])
            nearest[count] = candidates.min(initial=np.inf)
        self.objects[count], self.labels[count] = vector, label
        self.sizes[label] += 1
        self.count += 1


def run_per_event_loop(consumer, producer, topic, count):
    """Read one ordered topic of objects and labels, without transactions. Return the regions."""
    model, pending, regions = BaselineModel(count, 256, 10), {}, []
    while model.count < count:
        if (message := consumer.poll(1)) is None:
            continue
        event = msgspec.json.decode(message.value())
        if "label" in event:
            model.learn(pending.pop(event["id"]), event["label"])
            continue
        pending[event["id"]] = np.array(event["features"], np.float32)
        p_values = model.compute_p_values(pending[event["id"]])
        regions.append(np.flatnonzero(p_values > 0.05).tolist())
        prediction = {"id": event["id"], "region": regions[-1], "p_values": p_values.tolist()}
        producer.produce(topic, msgspec.json.encode(prediction))
    producer.flush()
    return regions


def run_copy_loop(servers, source, target):
    """Copy `source` to `target` in kafka-python transactions, with no other processing."""
    client_config = {"bootstrap_servers": servers, "retry_backoff_ms": 1, "metrics_enabled": False}
    consumer = kafka.KafkaConsumer(**client_config, fetch_max_wait_ms=10, max_poll_records=5000)
    producer = kafka.KafkaProducer(**client_config, transactional_id=target, batch_size=2**19)
    partition = kafka.TopicPartition(source, 0)
    consumer.assign([partition])
    consumer.seek(partition, 0)
    producer.init_transactions()
    while True:
        if records := consumer.poll(100).get(partition):
            producer.begin_transaction()
            for record in records:
                producer.send(target, record.value, record.key, partition=0)
            offsets = {partition: kafka.OffsetAndMetadata(records[-1].offset + 1, "", -1)}
            producer.send_offsets_to_transaction(offsets, target)
            producer.flush()
            producer.commit_transaction()


if __name__ == "__main__":
    run_copy_loop(*sys.argv[1:])
