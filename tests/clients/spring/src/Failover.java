import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ShutdownSignalException;
import java.io.IOException;
import java.io.OutputStream;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import org.springframework.amqp.core.AcknowledgeMode;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.ListenerContainerConsumerFailedEvent;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;
import org.springframework.amqp.rabbit.listener.api.ChannelAwareMessageListener;
import org.springframework.util.backoff.FixedBackOff;

/** Numbered messages, and what became of them. */
final class Failover {
    private final String url;
    private final Set<String> confirmed = ConcurrentHashMap.newKeySet();
    private final Set<String> consumed = ConcurrentHashMap.newKeySet();
    private final AtomicInteger errors = new AtomicInteger();
    private volatile boolean ended;
    private int duplicated;
    private long last;
    private long longestGap;

    Failover(String url) {
        this.url = url;
    }

    void run() throws Exception {
        var worker = new Thread(() -> {
            try {
                work();
            } catch (Exception error) {
                fail(error);
            }
        });
        worker.start();
        System.in.transferTo(OutputStream.nullOutputStream());
        ended = true;
        worker.join(90_000);
        if (worker.isAlive()) {
            fail("timed out");
        }
        report();
    }

    private void work() throws Exception {
        var factory = Main.confirmingFactory(url);
        // Spring has no setting that stops it from connecting again on demand.
        var dialed = new AtomicBoolean();
        factory.getRabbitConnectionFactory().setSocketConfigurator(socket -> {
            if (dialed.getAndSet(true)) {
                throw new IOException("not reconnecting");
            }
            socket.setTcpNoDelay(true);
        });
        factory.addChannelListener((channel, transactional) -> channel.addShutdownListener(this::closed));
        var admin = new RabbitAdmin(factory);
        var template = new RabbitTemplate(factory);
        var queue = Main.PREFIX + ".failover";
        admin.declareQueue(QueueBuilder.durable(queue).withArgument("x-queue-type", "classic").build());

        var container = new SimpleMessageListenerContainer(factory);
        container.setQueueNames(queue);
        container.setAcknowledgeMode(AcknowledgeMode.MANUAL);
        container.setPrefetchCount(20);
        container.setRecoveryBackOff(new FixedBackOff(0, 0));
        container.setMessageListener((ChannelAwareMessageListener) this::receive);
        container.setErrorHandler(this::fail);
        container.setApplicationEventPublisher(event -> {
            if (event instanceof ListenerContainerConsumerFailedEvent) {
                fail(event);
            }
        });
        container.start();

        for (int number = 0; !ended; number++) {
            var body = Integer.toString(number);
            if (!Main.acked(Main.publish(template, "", queue, body))) {
                fail("not confirmed");
            } else if (confirmed.add(body) && confirmed.size() == 1) {
                Main.await(20, () -> lost() == 0);
                System.out.println("ready");
            }
            Thread.sleep(20);
        }
        Main.await(60, () -> lost() == 0);
        container.stop();
        admin.deleteQueue(queue);
        factory.destroy();
    }

    private synchronized void receive(Message message, Channel channel) throws IOException {
        long now = System.nanoTime();
        if (!consumed.isEmpty()) {
            longestGap = Math.max(longestGap, now - last);
        }
        last = now;
        if (!consumed.add(Main.text(message))) {
            duplicated++;
        }
        channel.basicAck(message.getMessageProperties().getDeliveryTag(), false);
    }

    private void closed(ShutdownSignalException signal) {
        if (!signal.isInitiatedByApplication()) {
            fail(signal);
        }
    }

    private void fail(Object error) {
        errors.incrementAndGet();
        System.err.println(error);
    }

    private long lost() {
        return confirmed.stream().filter(number -> !consumed.contains(number)).count();
    }

    private synchronized void report() {
        System.out.printf(
                "{\"confirmed\":%s,\"lost\":%s,\"duplicated\":%s,\"errors\":%s,\"longest_gap_ms\":%s}%n",
                confirmed.size(), lost(), duplicated, errors, longestGap / 1_000_000);
    }
}
