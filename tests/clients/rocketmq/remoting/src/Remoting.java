import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.Phaser;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.RPCHook;

/**
 * Sends and consumes numbered messages, with the client of 4.9.7 or of 5.x at its default settings.
 *
 * <p>Arguments: NAME_SERVER TOPIC KINDS FOLDER [ACCESS_KEY SECRET_KEY]. It sends until FOLDER has a
 * file "stop", and consumes nothing while it has a file "hold". With -Dpop=true, the brokers
 * assign the consumer's queues. The kind "keyed" chooses each message's queue by its number modulo
 * 8, and is consumed by an orderly listener.
 */
public final class Remoting {
    private static final int KEYS = 8;
    private static final byte[] FIRST = "first".getBytes(StandardCharsets.UTF_8);
    private static final Phaser IN_FLIGHT = new Phaser(1);
    private static volatile DefaultMQProducer replier;

    public static void main(String[] args) throws Exception {
        String topic = args[1];
        Path folder = Path.of(args[3]);
        RPCHook keys = args.length > 4 ? new AclClientRPCHook(new SessionCredentials(args[4], args[5])) : null;
        patiently(() -> consume(args[0], topic, folder, keys, args[2].equals("keyed")));

        TransactionMQProducer producer = new TransactionMQProducer(topic + "-writers", keys);
        producer.setNamesrvAddr(args[0]);
        producer.setTransactionListener(new Transactions());
        producer.start();
        replier = producer;
        // A requester must begin with a request, which is what makes it known to the brokers at once.
        patiently(() -> args[2].equals("request")
                ? producer.request(new Message(topic, "request", FIRST), 30_000)
                : producer.send(new Message(topic, "plain", FIRST)));

        String[] kinds = args[2].split(",");
        for (long number = 0; !Files.exists(folder.resolve("stop")); number++) {
            String kind = kinds[(int) (number % kinds.length)];
            try {
                send(producer, topic, kind, number);
            } catch (Exception error) {
                failed(kind, error);
            }
            Thread.sleep(100);
        }
        IN_FLIGHT.arriveAndAwaitAdvance();
        System.out.println("stopped");
    }

    /** The first calls load classes, and on a busy machine that outlasts the client's time limits. */
    private static void patiently(Callable<?> step) throws InterruptedException {
        while (true) {
            try {
                step.call();
                return;
            } catch (Exception error) {
                System.out.println("not started: " + error.toString().replace('\n', ' '));
                Thread.sleep(200);
            }
        }
    }

    private static DefaultMQPushConsumer consume(
            String nameServer, String topic, Path folder, RPCHook keys, boolean isOrderly) throws Exception {
        DefaultMQPushConsumer consumer =
                new DefaultMQPushConsumer(topic + "-readers", keys, new AllocateMessageQueueAveragely());
        consumer.setNamesrvAddr(nameServer);
        if (Boolean.getBoolean("pop")) {
            // This is compiled against 4.9.7, which lacks the method.
            DefaultMQPushConsumer.class.getMethod("setClientRebalance", boolean.class).invoke(consumer, false);
        }
        consumer.subscribe(topic, "*");
        if (isOrderly) {
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
                take(messages, folder);
                return ConsumeOrderlyStatus.SUCCESS;
            });
        } else {
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> take(messages, folder));
        }
        try {
            consumer.start();
        } catch (Exception error) {
            // A 4.9.7 consumer that failed to start would keep running beside the next one.
            consumer.shutdown();
            throw error;
        }
        return consumer;
    }

    private static ConsumeConcurrentlyStatus take(List<MessageExt> messages, Path folder) {
        while (Files.exists(folder.resolve("hold"))) {
            java.util.concurrent.locks.LockSupport.parkNanos(50_000_000);
        }
        MessageExt message = messages.get(0);
        if (message.getTags().equals("retried") && message.getReconsumeTimes() == 0) {
            return ConsumeConcurrentlyStatus.RECONSUME_LATER;
        }
        if (message.getTags().equals("request")) {
            try {
                replier.send(MessageUtil.createReplyMessage(message, message.getBody()));
            } catch (Exception error) {
                failed("reply", error);
            }
        }
        System.out.println("got " + new String(message.getBody(), StandardCharsets.UTF_8));
        return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
    }

    private static void send(TransactionMQProducer producer, String topic, String kind, long number) throws Exception {
        Message message = new Message(topic, kind, Long.toString(number).getBytes(StandardCharsets.UTF_8));
        switch (kind) {
            case "delayed" -> message.setDelayTimeLevel(2);
            case "timed" -> message.getProperties().put("TIMER_DELAY_SEC", "4");
            default -> { }
        }
        if (kind.equals("async")) {
            sendAsync(producer, message, number);
        } else if (kind.equals("request")) {
            byte[] reply = producer.request(message, 30_000).getBody();
            System.out.println("sent " + new String(reply, StandardCharsets.UTF_8) + " unknown " + System.currentTimeMillis());
        } else if (kind.equals("transaction")) {
            sent(number, kind, producer.sendMessageInTransaction(message, number));
        } else if (kind.equals("keyed")) {
            int key = (int) (number % KEYS);
            sent(number, kind, producer.send(message, (queues, unused, none) -> queues.get(key % queues.size()), null));
        } else if (kind.startsWith("pinned:")) {
            sent(number, kind, producer.send(message, new MessageQueue(topic, kind.substring("pinned:".length()), 1)));
        } else {
            sent(number, kind, producer.send(message));
        }
    }

    private static void sendAsync(TransactionMQProducer producer, Message message, long number) throws Exception {
        IN_FLIGHT.register();
        producer.send(message, new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                sent(number, "async", result);
                IN_FLIGHT.arriveAndDeregister();
            }

            @Override
            public void onException(Throwable error) {
                failed("async", error);
                IN_FLIGHT.arriveAndDeregister();
            }
        });
    }

    /** The result names the broker that was asked. Its offset id has the one that stored it. */
    private static void sent(long number, String kind, SendResult result) {
        String store = "unknown";
        if (result.getOffsetMsgId() != null) {
            try {
                store = MessageDecoder.decodeMessageId(result.getOffsetMsgId()).getAddress().toString().substring(1);
            } catch (java.net.UnknownHostException error) {
                failed(kind, error);
            }
        }
        System.out.println("sent " + number + " " + store + " " + System.currentTimeMillis());
    }

    private static void failed(String kind, Throwable error) {
        System.out.println("error " + kind + " " + error.toString().replace('\n', ' '));
    }

    /** Leaves every other transaction for the broker to ask about. */
    private static final class Transactions implements TransactionListener {
        private boolean isLeft;

        @Override
        public LocalTransactionState executeLocalTransaction(Message message, Object number) {
            isLeft = !isLeft;
            return isLeft ? LocalTransactionState.UNKNOW : LocalTransactionState.COMMIT_MESSAGE;
        }

        @Override
        public LocalTransactionState checkLocalTransaction(MessageExt message) {
            return LocalTransactionState.COMMIT_MESSAGE;
        }
    }
}
