import java.io.OutputStream;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.context.annotation.Bean;

/** A Spring Boot application that sends itself work. See ../../run for its modes. */
@EnableAutoConfiguration
class BootWorker {
    private static final Set<String> DONE = ConcurrentHashMap.newKeySet();

    @Bean
    static Queue jobs() {
        return QueueBuilder.durable(Main.PREFIX + ".jobs").quorum().build();
    }

    @Bean
    static Queue questions() {
        return new Queue(Main.PREFIX + ".questions");
    }

    @RabbitListener(queues = "#{jobs.name}")
    void work(String job) {
        DONE.add(job);
    }

    @RabbitListener(queues = "#{questions.name}")
    String answer(String question) {
        return question.toUpperCase();
    }

    public static void main(String[] args) throws Exception {
        try (var context = SpringApplication.run(
                BootWorker.class,
                // Spring Boot does not decode a vhost, and takes none for the default.
                "--spring.rabbitmq.addresses=" + args[1].replace("/%2f", ""),
                "--spring.rabbitmq.publisher-confirm-type=correlated",
                "--spring.rabbitmq.template.reply-timeout=90s",
                "--spring.main.banner-mode=off")) {
            var template = context.getBean(RabbitTemplate.class);
            if (args[0].equals("failover")) {
                failover(template);
                return;
            }
            System.out.println("a reply: " + template.convertSendAndReceive(Main.PREFIX + ".questions", "hello"));
            System.out.println("a job is confirmed: " + send(template, 0));
            Main.await(90, () -> DONE.size() == 1);
        }
    }

    private static boolean send(RabbitTemplate template, int job) throws Exception {
        return Main.acked(Main.publish(template, "", Main.PREFIX + ".jobs", "job " + job));
    }

    private static void failover(RabbitTemplate template) throws Exception {
        var ended = new AtomicBoolean();
        var input = new Thread(() -> {
            try {
                System.in.transferTo(OutputStream.nullOutputStream());
            } catch (java.io.IOException error) {
                error.printStackTrace();
            }
            ended.set(true);
        });
        input.setDaemon(true);
        input.start();
        int sent = 0;
        int refused = 0;
        do {
            refused += send(template, sent) ? 0 : 1;
            if (++sent == 1) {
                System.out.println("ready");
            }
            Thread.sleep(100);
        } while (!ended.get());
        int confirmed = sent - refused;
        Main.await(90, () -> DONE.size() >= confirmed);
        System.out.printf(
                "{\"confirmed\": %d, \"lost\": %d, \"errors\": %d}%n", confirmed, confirmed - DONE.size(), refused);
    }
}
