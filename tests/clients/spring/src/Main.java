import java.net.URI;
import java.util.UUID;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.function.BooleanSupplier;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.connection.CorrelationData;
import org.springframework.amqp.rabbit.core.RabbitTemplate;

/** The test program on Spring AMQP. See ../../run for its modes. */
final class Main {
    static final String PREFIX = "spring-" + UUID.randomUUID();

    public static void main(String[] args) {
        // Exits explicitly, since the library's threads would keep a failed run alive.
        try {
            switch (args[0]) {
                case "scenarios" -> new Scenarios(args[1]).run();
                case "failover" -> new Failover(args[1]).run();
                default -> throw new IllegalArgumentException(args[0]);
            }
            System.exit(0);
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    /** Spring turns the auto-recovery of the client beneath it off. */
    static CachingConnectionFactory factory(String url) {
        return new CachingConnectionFactory(URI.create(url));
    }

    static CachingConnectionFactory confirmingFactory(String url) {
        var factory = factory(url);
        factory.setPublisherConfirmType(CachingConnectionFactory.ConfirmType.CORRELATED);
        factory.setPublisherReturns(true);
        return factory;
    }

    /** Returns the message's correlation once it has been acked or nacked. */
    static CorrelationData publish(RabbitTemplate template, String exchange, String key, String body)
            throws Exception {
        var correlation = new CorrelationData();
        template.convertAndSend(exchange, key, body, correlation);
        correlation.getFuture().get(90, TimeUnit.SECONDS);
        return correlation;
    }

    static boolean acked(CorrelationData correlation) {
        return correlation.getFuture().join().ack();
    }

    static String text(Message message) {
        return new String(message.getBody());
    }

    static void await(int seconds, BooleanSupplier condition) throws Exception {
        long start = System.nanoTime();
        while (!condition.getAsBoolean()) {
            if (System.nanoTime() - start > TimeUnit.SECONDS.toNanos(seconds)) {
                throw new TimeoutException();
            }
            Thread.sleep(10);
        }
    }
}
