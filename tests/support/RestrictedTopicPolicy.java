import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses the settings that serverless services manage, for topics named "*restricted*". */
public class RestrictedTopicPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        for (String key : Set.of("segment.ms", "segment.bytes", "min.insync.replicas")) {
            if (request.topic().contains("restricted") && request.configs().containsKey(key)) {
                throw new PolicyViolationException(key + " can't be set");
            }
        }
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
