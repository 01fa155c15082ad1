import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Map;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;

/** As Remoting, with the gRPC client. Its first argument is the address of RocketMQ's own proxy. */
public final class Grpc {
    public static void main(String[] args) throws Exception {
        String topic = args[1];
        ClientServiceProvider provider = ClientServiceProvider.loadService();
        ClientConfiguration configuration = ClientConfiguration.newBuilder()
                .setEndpoints(args[0]).enableSsl(false).build();
        waitForTheProxy(provider, configuration, topic);
        SimpleConsumer consumer = provider.newSimpleConsumerBuilder()
                .setClientConfiguration(configuration)
                .setConsumerGroup(topic + "-readers")
                .setAwaitDuration(Duration.ofSeconds(1))
                .setSubscriptionExpressions(Map.of(topic, FilterExpression.SUB_ALL))
                .build();
        for (int i = 0; i < 2; i++) {
            new Thread(() -> consume(consumer)).start();
        }

        Producer producer = provider.newProducerBuilder().setClientConfiguration(configuration).setTopics(topic).build();
        String[] kinds = args[2].split(",");
        for (long number = 0; !Files.exists(Path.of(args[3], "stop")); number++) {
            String kind = kinds[(int) (number % kinds.length)];
            MessageBuilder message = provider.newMessageBuilder()
                    .setTopic(topic).setTag(kind).setBody(Long.toString(number).getBytes(StandardCharsets.UTF_8));
            if (kind.equals("timed")) {
                message.setDeliveryTimestamp(System.currentTimeMillis() + 4000);
            }
            try {
                producer.send(message.build());
                System.out.println("sent " + number + " unknown " + System.currentTimeMillis());
            } catch (ClientException error) {
                System.out.println("error " + kind + " " + error.toString().replace('\n', ' '));
            }
            Thread.sleep(200);
        }
        System.out.println("stopped");
    }

    /**
     * RocketMQ's proxy says that it has started before it can answer in time. The first call loads classes in
     * both JVMs, which on a busy machine takes longer than the client's 3 s.
     */
    private static void waitForTheProxy(ClientServiceProvider provider, ClientConfiguration configuration, String topic)
            throws Exception {
        while (true) {
            try {
                provider.newProducerBuilder().setClientConfiguration(configuration).setTopics(topic).build().close();
                return;
            } catch (IllegalStateException error) {
                if (!String.valueOf(error.getCause()).contains("DEADLINE_EXCEEDED")) {
                    throw error;
                }
            }
        }
    }

    private static void consume(SimpleConsumer consumer) {
        while (true) {
            try {
                for (MessageView message : consumer.receive(32, Duration.ofSeconds(5))) {
                    // A message that is not acked is delivered again.
                    if (!message.getTag().orElse("").equals("retried") || message.getDeliveryAttempt() > 1) {
                        System.out.println("got " + StandardCharsets.UTF_8.decode(message.getBody()));
                        consumer.ackAsync(message);
                    }
                }
            } catch (ClientException | RuntimeException error) {
                System.out.println("receive failed: " + error.toString().replace('\n', ' '));
                java.util.concurrent.locks.LockSupport.parkNanos(200_000_000);
            }
        }
    }
}
