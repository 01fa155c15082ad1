<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>tandem</groupId>
    <artifactId>test-rocketmq</artifactId>
    <version>0</version>
  </parent>
  <artifactId>grpc</artifactId>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-client-java</artifactId>
      <version>5.0.8</version>
    </dependency>
  </dependencies>
</project>
