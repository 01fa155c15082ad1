import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ShutdownSignalException;
import java.util.Arrays;
import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.springframework.amqp.AmqpAuthenticationException;
import org.springframework.amqp.AmqpException;
import org.springframework.amqp.AmqpIOException;
import org.springframework.amqp.core.AcknowledgeMode;
import org.springframework.amqp.core.BindingBuilder;
import org.springframework.amqp.core.FanoutExchange;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.core.MessageBuilder;
import org.springframework.amqp.core.MessageListener;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.ChannelCallback;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.ListenerContainerConsumerFailedEvent;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;
import org.springframework.amqp.rabbit.listener.api.ChannelAwareMessageListener;
import org.springframework.amqp.rabbit.transaction.RabbitTransactionManager;
import org.springframework.transaction.support.TransactionTemplate;
import org.springframework.util.backoff.FixedBackOff;
import org.springframework.core.NestedExceptionUtils;

/** What Spring's own classes observe. */
final class Scenarios {
    private static final String MISSING = Main.PREFIX + ".missing";

    private final String url;
    private final CachingConnectionFactory factory;
    private final RabbitAdmin admin;
    private final RabbitTemplate template;

    private record Delivery(Message message, Channel channel) {
        long tag() {
            return message.getMessageProperties().getDeliveryTag();
        }

        @Override
        public String toString() {
            return Main.text(message) + ", redelivered " + message.getMessageProperties().isRedelivered();
        }
    }

    Scenarios(String url) {
        this.url = url;
        factory = Main.confirmingFactory(url);
        admin = new RabbitAdmin(factory);
        template = new RabbitTemplate(factory);
        template.setMandatory(true);
        template.setReplyTimeout(20_000);
    }

    void run() throws Exception {
        confirms();
        get();
        requeue();
        prefetch();
        transactions();
        cancel();
        directReply();
        fanOut();
        content();
        errors();
        wrongPassword();
        factory.destroy();
    }

    private void confirms() throws Exception {
        var queue = declare("confirms", Map.of("x-max-length", 1, "x-overflow", "reject-publish"));
        check("acked", publish(queue), true);
        check("acked by a full queue", publish(queue), false);
        check("mandatory", Main.publish(template, "", MISSING, "m").getReturned().getReplyCode(), 312);
        admin.deleteQueue(queue);
    }

    private void get() throws Exception {
        var queue = declare("get", Map.of());
        check("get empty", template.receiveAndConvert(queue), null);
        publish(queue);
        check("get", template.receiveAndConvert(queue), "m");
        admin.deleteQueue(queue);
    }

    private void requeue() throws Exception {
        var queue = declare("requeue", Map.of());
        var arrived = new LinkedBlockingQueue<Delivery>();
        var container = listen(queue, arrived);
        publish(queue);
        var first = next(arrived);
        check("delivery", first.toString(), "m, redelivered false");
        first.channel().basicReject(first.tag(), true);
        var second = next(arrived);
        check("delivery after reject", second.toString(), "m, redelivered true");
        second.channel().basicAck(second.tag(), false);
        // Stopping would put the message back if the ack had been lost.
        container.stop();
        check("waiting after ack", depth(queue), 0L);
        admin.deleteQueue(queue);
    }

    private void prefetch() throws Exception {
        var queue = declare("prefetch", Map.of());
        for (int i = 0; i < 5; i++) {
            publish(queue);
        }
        var arrived = new LinkedBlockingQueue<Delivery>();
        var container = listen(queue, arrived);
        next(arrived);
        var second = next(arrived);
        check("waiting after 2 arrived", depth(queue), 3L);
        second.channel().basicAck(second.tag(), true);
        next(arrived);
        next(arrived);
        check("waiting after 4 arrived", depth(queue), 1L);
        container.stop();
        check("arrived beyond the prefetch", arrived.size(), 0);
        admin.deleteQueue(queue);
    }

    private void transactions() {
        var queue = declare("transactions", Map.of());
        // A channel cannot have both confirms and transactions.
        var plain = Main.factory(url);
        var transacted = new RabbitTemplate(plain);
        transacted.setChannelTransacted(true);
        var transaction = new TransactionTemplate(new RabbitTransactionManager(plain));
        transaction.executeWithoutResult(status -> {
            transacted.convertAndSend(queue, "dropped");
            status.setRollbackOnly();
        });
        check("rollback", depth(queue), 0L);
        transaction.executeWithoutResult(status -> {
            transacted.convertAndSend(queue, "kept");
            check("before commit", depth(queue), 0L);
        });
        check("commit", transacted.receiveAndConvert(queue), "kept");
        plain.destroy();
        admin.deleteQueue(queue);
    }

    private void cancel() throws Exception {
        var queue = declare("cancel", Map.of());
        var failures = new LinkedBlockingQueue<Throwable>();
        var container = container(queue, message -> {});
        container.setDeclarationRetries(0);
        container.setApplicationEventPublisher(event -> {
            if (event instanceof ListenerContainerConsumerFailedEvent failed && failed.getThrowable() != null) {
                failures.add(failed.getThrowable());
            }
        });
        container.start();
        admin.deleteQueue(queue);
        check("cancel notice", next(failures).getClass().getSimpleName(), "ConsumerCancelledException");
        container.stop();
    }

    private void directReply() {
        var queue = declare("requests", Map.of());
        var replier = new RabbitTemplate(factory);
        var container = container(queue, request -> {
            var asked = request.getMessageProperties();
            var direct = asked.getReplyTo().startsWith("amq.rabbitmq.reply-to.");
            var reply = MessageBuilder.withBody((Main.text(request) + " pong, direct " + direct).getBytes());
            replier.send(asked.getReplyTo(), reply.setCorrelationId(asked.getCorrelationId()).build());
        });
        container.start();
        var reply = template.sendAndReceive(queue, new Message("ping".getBytes()));
        check("direct reply-to", Main.text(reply), "ping pong, direct true");
        template.stop();
        container.stop();
        admin.deleteQueue(queue);
    }

    private void fanOut() throws Exception {
        var exchange = new FanoutExchange(Main.PREFIX + ".fanout");
        admin.declareExchange(exchange);
        var queues = List.of(admin.declareQueue(), admin.declareQueue());
        queues.forEach(queue -> admin.declareBinding(BindingBuilder.bind(queue).to(exchange)));
        Main.publish(template, exchange.getName(), "", "all");
        var bodies = queues.stream().map(queue -> template.receiveAndConvert(queue.getName(), 20_000));
        check("fan-out", bodies.toList(), List.of("all", "all"));
        admin.deleteExchange(exchange.getName());
    }

    private void content() {
        var queue = declare("content", Map.of());
        var body = new byte[300 * 1024];
        for (int i = 0; i < body.length; i++) {
            body[i] = (byte) (i % 251);
        }
        Map<String, Object> headers = Map.of("flag", true, "list", List.of(1, "two"), "table", Map.of("n", 1L << 40));
        template.send(queue, MessageBuilder.withBody(body)
                .copyHeaders(headers)
                .setContentEncoding("identity")
                .setPriority(3)
                .setCorrelationId("correlation")
                .setReplyTo("reply")
                .setExpiration("600000")
                .setMessageId("message")
                .setTimestamp(new Date(1_700_000_000_000L))
                .setType("type")
                .setAppId("app")
                .build());
        var message = template.receive(queue, 20_000);
        var got = message.getMessageProperties();
        var properties = List.of(
                got.getContentType(), got.getContentEncoding(), got.getReceivedDeliveryMode(), got.getPriority(),
                got.getCorrelationId(), got.getReplyTo(), got.getExpiration(), got.getMessageId(),
                got.getTimestamp().getTime(), got.getType(), got.getAppId());
        check("properties", properties.toString(),
                "[application/octet-stream, identity, PERSISTENT, 3, correlation, reply, 600000, message, "
                        + "1700000000000, type, app]");
        var received = new TreeMap<>(got.getHeaders());
        // Spring adds this one, with a random value.
        received.remove("spring_listener_return_correlation");
        check("headers", received, headers);
        check("large body intact", Arrays.equals(message.getBody(), body), true);
        admin.deleteQueue(queue);
    }

    private void errors() throws Exception {
        var queue = declare("errors", Map.of());
        fails("passive declare", 404, channel -> channel.queueDeclarePassive(MISSING));
        fails("inequivalent", 406,
                channel -> channel.queueDeclare(queue, true, false, false, Map.of("x-max-length", 1)));
        fails("missing exchange", 404, channel -> {
            channel.basicPublish(MISSING, "", null, new byte[0]);
            return null;
        });
        fails("unknown delivery tag", 406, channel -> {
            channel.basicAck(99, false);
            return null;
        });
        admin.deleteQueue(queue);
    }

    private void wrongPassword() {
        var wrong = Main.factory(url);
        wrong.setPassword("wrong");
        var result = "accepted";
        try {
            wrong.createConnection();
        } catch (AmqpAuthenticationException | AmqpIOException error) {
            // The proxy needs the vhost to find a broker, and so refuses a login one step later.
            result = NestedExceptionUtils.getMostSpecificCause(error).getMessage().contains("ACCESS_REFUSED") ? "refused" : "failed";
        }
        check("wrong password", result, "refused");
    }

    private void fails(String name, int code, ChannelCallback<?> act) throws Exception {
        var signals = new LinkedBlockingQueue<ShutdownSignalException>();
        try {
            template.execute(channel -> {
                channel.addShutdownListener(signals::add);
                return act.doInRabbit(channel);
            });
        } catch (AmqpException error) {
            // A method without a reply fails only by the shutdown signal, so all cases use that.
        }
        var close = (AMQP.Channel.Close) next(signals).getReason();
        check(name, close.getReplyCode(), code);
        System.out.println(name + " text: " + close.getReplyText().replace(Main.PREFIX, "PREFIX"));
    }

    private String declare(String name, Map<String, Object> arguments) {
        return admin.declareQueue(QueueBuilder.durable(Main.PREFIX + "." + name).withArguments(arguments).build());
    }

    private long depth(String queue) {
        return admin.getQueueInfo(queue).getMessageCount();
    }

    private boolean publish(String queue) throws Exception {
        return Main.acked(Main.publish(template, "", queue, "m"));
    }

    private SimpleMessageListenerContainer container(String queue, MessageListener listener) {
        var container = new SimpleMessageListenerContainer(factory);
        container.setQueueNames(queue);
        container.setMessageListener(listener);
        container.setRecoveryBackOff(new FixedBackOff(0, 0));
        // The container notices a cancel or a stop only this often.
        container.setReceiveTimeout(50);
        return container;
    }

    /** Starts a container with a prefetch of 2, which leaves the acks to the caller. */
    private SimpleMessageListenerContainer listen(String queue, BlockingQueue<Delivery> arrived) {
        ChannelAwareMessageListener listener = (message, channel) -> arrived.add(new Delivery(message, channel));
        var container = container(queue, listener);
        container.setAcknowledgeMode(AcknowledgeMode.MANUAL);
        container.setPrefetchCount(2);
        container.start();
        return container;
    }

    private static <T> T next(BlockingQueue<T> from) throws InterruptedException {
        return Objects.requireNonNull(from.poll(20, TimeUnit.SECONDS), "timed out");
    }

    private static void check(String name, Object result, Object expected) {
        System.out.println(name + ": " + result);
        if (!Objects.equals(result, expected)) {
            throw new IllegalStateException(name + ": expected " + expected);
        }
    }
}
