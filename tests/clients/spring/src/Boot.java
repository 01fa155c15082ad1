import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.springframework.amqp.core.BindingBuilder;
import org.springframework.amqp.core.Declarables;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.TopicExchange;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.context.annotation.Bean;

/** An ordinary Spring Boot application. It declares two topics at its start, and uses both. */
@EnableAutoConfiguration
class Boot {
  private static final CountDownLatch RECEIVED = new CountDownLatch(2);

  private static Declarables topic(String name) {
    var exchange = new TopicExchange(name);
    var queue = new Queue(name + ".q");
    return new Declarables(
        exchange, queue, BindingBuilder.bind(queue).to(exchange).with(queue.getName()));
  }

  @Bean
  Declarables sales() {
    return topic("sales");
  }

  @Bean
  Declarables mail() {
    return topic("mail");
  }

  @RabbitListener(queues = {"sales.q", "mail.q"})
  void receive(String body) {
    System.out.println("got " + body);
    RECEIVED.countDown();
  }

  public static void main(String[] args) throws InterruptedException {
    try (var context = SpringApplication.run(Boot.class, args)) {
      var template = context.getBean(RabbitTemplate.class);
      template.convertAndSend("sales", "sales.q", "a sale");
      template.convertAndSend("mail", "mail.q", "a letter");
      if (!RECEIVED.await(60, TimeUnit.SECONDS)) {
        throw new IllegalStateException("a message has not come");
      }
    }
  }
}
